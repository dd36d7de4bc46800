"""One rank may leave its optimizer's step to stock, and a parameter's marks may change."""

from unittest import mock

import mega_adapt
import pytest
import torch
import torch.distributed as dist

from tests_extend.commons import initialize_model_parallel, status_of
from tests_extend.support.moe_layers import Wire
from tests_extend.support.optimizers import Run
from tests_extend.unit_tests.common import DistributedTest
from tests_extend.unit_tests.optimizer.test_optimizer_step import MOE, updates_by

CLIP = "megatron.core.optimizer.clip_grads:clip_grad_by_total_norm_fp32"


def log_clipping_on_rank_0():
    """The manual's example. Returns the list of its calls."""
    calls = []

    def logged(original):
        def replacement(*args, **kwargs):
            calls.append("clipping")
            return original(*args, **kwargs)

        return replacement

    if dist.get_rank() == 0:
        mega_adapt.register_patch(CLIP, logged)
    return calls


class TestOneRank(DistributedTest):
    world_size = 1

    def test_a_parameter_that_is_marked_shared_later_leaves_the_norm(self):
        initialize_model_parallel()
        run = Run(torch.float32, distributed=False).train(1)
        shared, *others = run.slices
        shared.shared = True
        run.backward()
        wanted = torch.cat([each.main_grad.double().flatten() for each in others]).norm()
        with updates_by("ours"):
            assert float(run.optimizer.step()[1]) == pytest.approx(wanted.item(), rel=1e-6)

    def test_adams_step_that_is_wrapped_on_its_class_runs_on_clipped_gradients(self):
        initialize_model_parallel()
        run = Run().train(1)
        adam, calls = type(run.members[0].optimizer), []

        def step(self, original=adam.step):
            calls.append(self)
            return original(self)

        with mock.patch.object(adam, "step", step), updates_by("stock"):
            run.train(1)
        assert calls.count(run.members[0].optimizer) == 1
        assert "step is wrapped" in status_of("ChainedOptimizer.step").reason


class TestTwoRanks(DistributedTest):
    timeout = 120

    @pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
    def test_the_manuals_patch_on_rank_0_alone_gives_both_ranks_the_true_norm(self, dtype):
        initialize_model_parallel()
        calls = log_clipping_on_rank_0()
        mega_adapt.configure(verify=1)  # which must add no collective either
        with updates_by("ours" if dist.get_rank() else "stock"):
            Run(dtype).train(2)
        assert len(calls) == (0 if dist.get_rank() else 2)

    def test_a_step_makes_stocks_collectives(self):
        initialize_model_parallel(expert_model_parallel_size=2)
        for options in {}, {"distributed": False}, {"log_num_zeros_in_grad": True}:
            wires = {}
            for side in "ours", "stock":
                mega_adapt.configure(disable="" if side == "ours" else "optimizer")
                run = Run(torch.float16, model=MOE, **options)
                run.backward()
                with Wire() as wires[side], updates_by(side):
                    run.optimizer.step()
            assert wires["ours"].collectives == wires["stock"].collectives != []

    def test_an_overflow_in_the_experts_lowers_every_scale_also_on_a_rank_that_runs_stock(self):
        initialize_model_parallel(expert_model_parallel_size=2)
        log_clipping_on_rank_0()
        run = Run(torch.float16, model=MOE).train(1)
        run.backward()
        if dist.get_rank() == 1:
            expert = next(each for each in run.slices if not getattr(each, "allreduce", True))
            expert.main_grad.fill_(torch.inf)
        assert run.optimizer.step() == (False, None, None)
        assert [member.grad_scaler.scale.item() for member in run.members] == [512, 512]
        run.train(1)
