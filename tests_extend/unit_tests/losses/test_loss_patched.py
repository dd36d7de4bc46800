"""A user's patch inside the loss or the output layer, on every rank or on one alone."""

import contextlib
import functools
import inspect
import sys
from unittest import mock

import mega_adapt
import pytest
import torch
import torch.distributed as dist
from mega_adapt.patches.losses import LOSSES, cross_entropy
from megatron.core import parallel_state, tensor_parallel
from megatron.core.models.gpt import GPTModel

from tests_extend.commons import forget_what_ran, initialize_model_parallel, status_of
from tests_extend.harness.machine import ON_GPU
from tests_extend.support.heads import budget
from tests_extend.support.models import loss_and_gradients, small_gpt
from tests_extend.support.reference import assert_matches, expected, problem, shard
from tests_extend.unit_tests.common import DistributedTest
from tests_extend.unit_tests.losses.test_loss_functions import FUSED, PLAIN, on_shard, plain

HOME = sys.modules[inspect.unwrap(tensor_parallel.vocab_parallel_cross_entropy).__module__]
HELPERS = HOME.VocabParallelCrossEntropy


def doubling(owner, name, place=None):
    """Doubles the function's result, or the one in this place."""
    stock = getattr(owner, name)

    @functools.wraps(stock)
    def doubled(*args, **kwargs):
        result = stock(*args, **kwargs)
        if place is None:
            return result * 2
        return tuple(each * 2 if at == place else each for at, each in enumerate(result))

    return mock.patch.object(owner, name, staticmethod(doubled) if owner is HELPERS else doubled)


def replaced(owner, name):
    """By code that does what Megatron's does, and never calls ours."""
    stock = inspect.unwrap(getattr(owner, name))
    return mock.patch.object(owner, name, lambda *args, **kwargs: stock(*args, **kwargs))


def uncompiled():
    """Megatron compiles the helpers of its fused loss, which takes longer than these tests."""
    return torch.compiler.set_stance("force_eager")


def on(ranks, patch):
    return patch if dist.get_rank() in ranks else contextlib.nullcontext()


def assert_stocks(model, patch, ranks):
    with on(ranks, patch), uncompiled():
        ours = loss_and_gradients(model)
        with mega_adapt.stock():
            stocks = loss_and_gradients(model)
    torch.testing.assert_close(ours, stocks, rtol=1e-4, atol=1e-5)
    return ours


class TestTwoShards(DistributedTest):
    timeout = 120

    @pytest.mark.parametrize("mib", [5120, 0])
    def test_a_patched_helper_gives_stocks_result(self, mib):
        initialize_model_parallel(2)
        fused = sys.modules[inspect.unwrap(fused_function()).__module__]
        cases = [
            (False, doubling(HELPERS, "calculate_predicted_logits", 2)),
            (False, doubling(HELPERS, "calculate_gradients")),
            (True, doubling(fused, "calculate_cross_entropy_loss", 1)),
            (True, doubling(fused, "calculate_gradients")),
        ]
        if "bfloat16" in inspect.getsource(inspect.unwrap(fused.calculate_gradients)):
            del cases[2:]  # this release rounds the fused gradient, so it is no reference
        with budget(mib):
            for fusion, patch in cases:
                model = small_gpt(cross_entropy_loss_fusion=fusion)
                unpatched = assert_stocks(model, patch, ())
                for ranks in (0, 1), (1,):
                    forget_what_ran()
                    patched = assert_stocks(model, patch, ranks)
                    row = status_of(FUSED if fusion else PLAIN)
                    assert (
                        row.ran == (dist.get_rank() not in ranks) != (patch.attribute in row.reason)
                    )
                    if dist.get_rank() in ranks:
                        with pytest.raises(AssertionError):
                            torch.testing.assert_close(patched, unpatched, rtol=1e-2, atol=1e-4)

    def test_the_fused_head_skips_no_patch_of_the_output_layers_functions(self):
        initialize_model_parallel(2)
        model, layers = small_gpt(), tensor_parallel.layers
        patch = doubling(layers, "linear_with_grad_accumulation_and_async_allreduce")
        with budget(0):
            for ranks in (0, 1), (1,):
                assert_stocks(model, patch, ranks)
        assert patch.attribute in status_of("GPTModel._postprocess").reason

    def test_the_heads_method_may_be_replaced_or_wrapped_on_one_rank(self):
        initialize_model_parallel(2)
        model = small_gpt()
        wrapped = mock.patch.object(model, "_postprocess", wraps=model._postprocess)
        cases = [(wrapped, (0, 1), True), (wrapped, (0,), False)]
        cases += [(replaced(GPTModel, "_postprocess"), ranks, False) for ranks in ((0, 1), (1,))]
        with budget(0):
            for patch, ranks, is_fused in cases:
                forget_what_ran()
                assert_stocks(model, patch, ranks)
                assert status_of("GPTModel._postprocess").ran == is_fused

    def test_a_loss_replaced_on_one_rank_meets_ours_on_the_other(self):
        initialize_model_parallel(2)
        for parallel_output in True, False:
            model = small_gpt(parallel_output=parallel_output)
            ours = loss_and_gradients(model)[0]
            with mega_adapt.stock():
                stocks = loss_and_gradients(model)[0]
            with on((1,), replaced(HOME, PLAIN)), on((1,), replaced(tensor_parallel, PLAIN)):
                mixed = loss_and_gradients(model)[0]
            torch.testing.assert_close(mixed, stocks if dist.get_rank() else ours)

    def test_smoothing_and_verify_do_not_wait_for_a_rank_that_runs_stock(self):
        initialize_model_parallel(2)
        mega_adapt.configure(verify=2)
        inputs, smoothing = problem(3, 2, 64), 0.1
        with on((1,), doubling(HELPERS, "calculate_gradients")):
            found = on_shard(plain, *inputs, label_smoothing=smoothing)
        if dist.get_rank() == 0:
            wanted = expected(*inputs, label_smoothing=smoothing * 64 / 63)
            assert_matches(found, wanted, dist.group.WORLD)

    @pytest.mark.skipif(ON_GPU, reason="the other rank's error would end its use of the GPU")
    def test_transformer_engines_loss_is_patched_on_every_rank_or_all_raise(self):
        initialize_model_parallel(2)
        group, (logits, target, _) = (
            parallel_state.get_tensor_model_parallel_group(),
            problem(3, 64),
        )
        theirs = inspect.unwrap(fused_function())  # which stands for it here
        ours = cross_entropy.transformer_engines(theirs, LOSSES.record(FUSED))
        patch = doubling(sys.modules[theirs.__module__], "calculate_cross_entropy_loss", 1)
        loss = ours(shard(logits, group).clone(), target, tp_group=group)
        with patch, uncompiled():
            doubled = ours(shard(logits, group).clone(), target, tp_group=group)
        torch.testing.assert_close(doubled, 2 * loss)
        error = mega_adapt.PatchError if dist.get_rank() else ValueError
        with on((1,), patch), pytest.raises(error):
            ours(shard(logits, group).clone(), target, tp_group=group)


class TestOneRank(DistributedTest):
    world_size = 1

    def test_torch_compile_skips_no_patched_helper(self):
        initialize_model_parallel()
        logits, target, upstream = problem(3, 2, 64)
        loss = expected(logits, target, upstream)[0].float()
        with doubling(HELPERS, "calculate_cross_entropy_loss", 1):
            compiled = torch.compile(plain, backend="eager")
            torch.testing.assert_close(compiled(logits.clone(), target), 2 * loss)


def fused_function():
    from megatron.core.fusions import fused_cross_entropy

    return getattr(fused_cross_entropy, FUSED)
