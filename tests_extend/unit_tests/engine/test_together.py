"""A patch with collectives of its own, lost on one rank, is an error. It would be a hang."""

from tests_extend.commons import initialize_model_parallel

# isort: split
import inspect
import sys
import types

import mega_adapt
import pytest
import torch.distributed as dist
from mega_adapt._engine import together
from megatron.core import tensor_parallel

from tests_extend.support.recomputing import FULL, Model, assert_same
from tests_extend.unit_tests.common import DistributedTest


def checkpoint_without_us():
    stock = inspect.unwrap(tensor_parallel.checkpoint)
    tensor_parallel.checkpoint = lambda *args: stock(*args)


def checkpoint_around_us():
    ours = tensor_parallel.checkpoint
    tensor_parallel.checkpoint = lambda *args: ours(*args)


class TestTwoRanks(DistributedTest):
    @pytest.mark.parametrize(
        ("replace", "ranks"), [(checkpoint_without_us, {0, 1}), (checkpoint_around_us, {1})]
    )
    @pytest.mark.slow_but("checkpoint_around_us-ranks1")
    def test_all_ranks_may_replace_it_and_one_may_wrap_it(self, replace, ranks):
        initialize_model_parallel(2)
        model = Model(**FULL)
        wanted = model.step()
        if dist.get_rank() in ranks:
            replace()
        assert_same(model.step(), wanted)

    @pytest.mark.parametrize("target", ["checkpoint", "HybridModel.forward"])
    @pytest.mark.slow_but("checkpoint")
    def test_one_rank_alone_gets_an_error_that_names_it(self, target):
        if target != "checkpoint":
            hybrid = pytest.importorskip("megatron.core.models.hybrid.hybrid_model").HybridModel
        initialize_model_parallel(2)
        model, together.PATIENCE_SECONDS = Model(**FULL), 0.2
        model.step()
        if dist.get_rank() == 1:
            if target == "checkpoint":
                checkpoint_without_us()
            else:
                model.gpt.__class__ = type("Model", (hybrid,), {})
                model.gpt.forward = types.MethodType(lambda *_, **__: None, model.gpt)
            with pytest.raises(mega_adapt.PatchError, match=f"{target} was replaced on rank 1"):
                model.forward()
        dist.barrier()


def test_every_patch_that_exchanges_messages_of_its_own_is_watched():
    records = sys.modules["mega_adapt._engine.process"].PROCESS.records
    watched = {each.patch.name for each in records if each.patch.together}
    in_frameworks = {each.patch.name for each in records if each.feature.name == "rl"}
    assert watched > {"te_parallel_cross_entropy", "TransformerBlock.__call__", *in_frameworks}
