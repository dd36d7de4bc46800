"""What the buckets hold after a reduction, in each of Megatron's modes, and what was sent."""

import contextlib
import itertools
import os
from unittest import mock

import mega_adapt
import pytest
import torch
import torch.distributed as dist
from megatron.core.distributed import DistributedDataParallelConfig
from megatron.core.distributed.param_and_grad_buffer import _ParamAndGradBucket

from tests_extend.commons import initialize_model_parallel, status_of
from tests_extend.harness.machine import DEVICE, ON_GPU
from tests_extend.support.buckets import (
    Known,
    Observed,
    assert_mean,
    assert_sum,
    backward,
    bare_group,
    bucket_kernel_calls,
    gradients_for,
    own_part,
    random_gradient,
    reduced,
    wrap,
)
from tests_extend.support.reference import DTYPES
from tests_extend.unit_tests.common import DistributedTest

START = "_ParamAndGradBucketGroup.start_grad_sync"
KERNELS = "triton" if ON_GPU else "torch"
SHARDED = {"use_distributed_optimizer": True}
FP32_SUMS = {**SHARDED, "reduce_scatter_with_fp32_accumulation": True}


def train(ddp, steps=3, microbatches=2):
    """Megatron overlaps from the second step on. Checks each mean, and returns the last."""
    for step in range(steps):

        def microbatches_of(rank, step=step):
            return [gradients_for(ddp, step, index, rank=rank) for index in range(microbatches)]

        backward(ddp, *microbatches_of(dist.get_rank()))
        ddp.finish_grad_sync()
        assert_mean(ddp, microbatches_of)
    return reduced(ddp)


def assert_equal(ours, stock):
    torch.testing.assert_close(ours, stock, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("sharded", [False, True], ids=["all_reduce", "distributed_optimizer"])
class TestEightRanks(DistributedTest):
    world_size = 8

    def test_a_bare_group_reduces_once_to_the_mean_with_and_without_overlap(self, dtype, sharded):
        everyones = [random_gradient(8 * 700, dtype, rank) for rank in range(8)]
        results = []
        for overlap in False, True:
            group = bare_group(
                everyones[dist.get_rank()].clone(),
                scale=1 / 8,
                use_distributed_optimizer=sharded,
                overlap_grad_reduce=overlap,
                check_for_nan_in_grad=True,
            )
            with bucket_kernel_calls(KERNELS) as calls:
                group.start_grad_sync()
                group.finish_grad_sync()
            assert calls == {"scale_and_square": 1}
            part = own_part(group.buckets[0], dist.group.WORLD, sharded)
            results.append(group.buckets[0].grad_data[part])
            assert_sum(results[-1], [gradient[part] for gradient in everyones], 1 / 8)
        assert_equal(*results)

    @pytest.mark.slow_but("all_reduce-dtype0", "distributed_optimizer-dtype1")
    def test_ddp_gives_the_mean_and_the_bits_of_stock(self, dtype, sharded):
        initialize_model_parallel()
        for overlap in False, True:
            options = {"use_distributed_optimizer": sharded, "overlap_grad_reduce": overlap}
            with bucket_kernel_calls(KERNELS) as calls:
                with mega_adapt.stock():
                    stock = train(wrap(Known(dtype), **options), steps=2)
                assert not calls
                ours = train(wrap(Known(dtype), **options), steps=2)
            assert calls == {"scale_and_square": 2 * len(ours)}
            assert_equal(ours, stock)


BF16 = {"dtype": torch.bfloat16}
EXPERTS = {"experts": ("second", "fourth")}
# name: (Megatron's layout, the module's options, DDP's options)
MODES = {
    "check off": ({}, {}, {"check_for_nan_in_grad": False}),
    "check off, sharded": ({}, BF16, {"check_for_nan_in_grad": False, **SHARDED}),
    "large gradients": ({}, {}, {"check_for_nan_in_grad": False, "check_for_large_grads": True}),
    "fp32 gradients": ({}, BF16, {"grad_reduce_in_fp32": True, **SHARDED}),
    "average in collective": ({}, {}, {"average_in_collective": True}),
    "fp32 accumulation": ({}, BF16, FP32_SUMS),
    "two instances": ({"num_distributed_optimizer_instances": 2}, {}, SHARDED),
    "an instance per rank": ({"num_distributed_optimizer_instances": 4}, {}, SHARDED),
    "experts": ({"expert_model_parallel_size": 2}, EXPERTS, SHARDED),
    "experts, averaged": (
        {"expert_model_parallel_size": 2},
        EXPERTS,
        {"average_in_collective": True},
    ),
    "experts without replicas": ({"expert_model_parallel_size": 4}, EXPERTS, {}),
    "per-token loss": ({}, {}, {"model_options": {"calculate_per_token_loss": True}}),
    "frozen weights": ({}, {"frozen": ("second", "small")}, SHARDED),
    "two types in one group, as with fp8 weights": (
        {},
        {**BF16, "fp32": ("third",)},
        {"disable_bucketing": True, "grad_reduce_in_fp32": True},
    ),
    "tensor and context parallel": (
        {"tensor_model_parallel_size": 2, "context_parallel_size": 2},
        {},
        SHARDED,
    ),
}


class TestModes(DistributedTest):
    world_size = 4

    @pytest.mark.parametrize("mode", MODES)
    @pytest.mark.slow_but(
        "fp32 accumulation", "two instances", "experts", "per-token loss", "frozen weights"
    )
    def test_the_mean_and_the_bits_are_stocks_with_at_most_one_more_collective(self, mode):
        layout, module_options, options = MODES[mode]
        initialize_model_parallel(**layout)
        instances = layout.get("num_distributed_optimizer_instances", 1)
        for overlap in False, True:
            runs = []
            for block in mega_adapt.stock(), contextlib.nullcontext():
                ddp = wrap(
                    Known(**module_options),
                    overlap_grad_reduce=overlap,
                    num_distributed_optimizer_instances=instances,
                    **options,
                )
                with block:
                    train(ddp, steps=1)
                    with Observed() as seen:
                        runs.append((train(ddp, steps=1, microbatches=3), seen.collectives))
            (stock, stock_sent), (ours, sent) = runs
            assert_equal(ours, stock)
            needed = [collective for collective in stock_sent if collective.ranks > 1]
            verdict = [("allreduce_", 4, 1)] * ddp.ddp_config.check_for_nan_in_grad
            assert sent == needed + verdict
        assert status_of(START).ran

    def test_triton_kernels_under_ddp(self):
        os.environ["TRITON_INTERPRET"] = "0" if ON_GPU else "1"
        initialize_model_parallel()
        ddp = wrap(Known(torch.float16), overlap_grad_reduce=True, **FP32_SUMS)
        with bucket_kernel_calls("triton") as calls:
            buckets = len(train(ddp, steps=2))
        assert calls == {"scale_and_square": 2 * buckets, "sum_rows": 2 * buckets}

    def test_a_forced_all_reduce_fills_the_whole_bucket(self):
        initialize_model_parallel()
        for overlap in False, True:
            ddp = wrap(Known(), overlap_grad_reduce=overlap, **SHARDED)
            ddp.force_all_reduce = True
            for _ in range(2):
                backward(ddp, gradients_for(ddp))
                ddp.finish_grad_sync(force_all_reduce=True)
                assert_mean(ddp, lambda r, ddp=ddp: [gradients_for(ddp, rank=r)], sharded=False)

    def test_gradients_kept_in_fp32_beside_the_bucket_are_checked_and_reduced(self):
        option = "param_name_patterns_for_fp32_local_accumulation"
        if not hasattr(DistributedDataParallelConfig, option):
            pytest.skip("this release has no such gradients")
        initialize_model_parallel()
        ddp = wrap(Known(**BF16), overlap_grad_reduce=True, **{option: ("second",)})
        train(ddp)
        weight = ddp.module.second
        assert_equal(weight.main_grad, weight.main_grad_copy_in_grad_buffer.float())
        backward(ddp, {**gradients_for(ddp), "second": weight.detach() * torch.inf * 0})
        with pytest.raises(RuntimeError, match="found NaN"):
            ddp.finish_grad_sync()

    def test_one_models_fp32_accumulation_does_not_spoil_anothers_reduction(self):
        initialize_model_parallel()
        plain = wrap(Known(), overlap_grad_reduce=True, **SHARDED)
        accumulating = wrap(Known(**BF16), overlap_grad_reduce=True, **FP32_SUMS)
        for ddp, sums in (plain, 0), (accumulating, 1):
            with bucket_kernel_calls(KERNELS) as calls:
                buckets = len(train(ddp))
            assert calls["sum_rows"] == 3 * buckets * sums

    @pytest.mark.parametrize("instances", [1, 2])
    def test_start_then_finish_on_ddp_reduces_once(self, instances):
        initialize_model_parallel(num_distributed_optimizer_instances=instances)
        for overlap in False, True:
            options = {"num_distributed_optimizer_instances": instances, **SHARDED}
            ddp = wrap(Known(), overlap_grad_reduce=overlap, **options)
            for step in range(2):
                ddp.zero_grad_buffer()
                with ddp.no_sync():  # as the pipeline schedules do
                    ddp(gradients_for(ddp, step)).backward()
                ddp.start_grad_sync()
                ddp.finish_grad_sync()
                assert_mean(ddp, lambda r, ddp=ddp, step=step: [gradients_for(ddp, step, rank=r)])

    def test_without_overlap_a_backward_between_start_and_finish_is_reduced_too(self):
        initialize_model_parallel()
        ddp = wrap(Known())
        backward(ddp, gradients_for(ddp, 0))
        ddp.start_grad_sync()
        ddp(gradients_for(ddp, 1)).backward()
        ddp.finish_grad_sync()
        assert_mean(ddp, lambda rank: [gradients_for(ddp, step, rank=rank) for step in (0, 1)])

    def test_two_instances_wait_for_the_stream_that_backward_ran_on(self):
        initialize_model_parallel(num_distributed_optimizer_instances=2)
        options = {"num_distributed_optimizer_instances": 2, **SHARDED}
        side = torch.cuda.Stream()
        with torch.cuda.stream(side):
            ddp = wrap(Known(), overlap_grad_reduce=True, check_for_nan_in_grad=False, **options)
            train(ddp, steps=1)
            gradients = gradients_for(ddp)
            if ON_GPU:  # a reduction that did not wait would now run first
                torch.cuda._sleep(10**9)
            waits = mock.patch.object(
                type(side), "wait_stream", autospec=True, side_effect=type(side).wait_stream
            )
            current = mock.patch("torch.cuda.current_stream", return_value=side)
            with waits as wait, contextlib.nullcontext() if ON_GPU else current:
                backward(ddp, gradients)
                ddp.finish_grad_sync()
            assert_mean(ddp, lambda rank: [gradients_for(ddp, rank=rank)])
        own = ddp.bucket_groups[0].communication_stream
        same = (lambda a, b: a == b) if ON_GPU else (lambda a, b: a is b)
        for waiter, awaited in (own, side), (side, own):
            assert any(
                same(c.args[0], waiter) and same(c.args[1], awaited) for c in wait.mock_calls
            )


class TestFiveRanks(DistributedTest):
    world_size = 5

    def test_fp32_accumulation_of_256_and_four_ones_is_260(self, kernels):
        for overlap in False, True:
            value = 256 if dist.get_rank() == 0 else 1
            gradient = torch.full([5, 64], value, dtype=torch.bfloat16, device=DEVICE)
            group = bare_group(gradient.view(-1), overlap_grad_reduce=overlap, **FP32_SUMS)
            with bucket_kernel_calls(kernels) as calls:
                group.start_grad_sync()
                group.finish_grad_sync()
            assert calls == {"sum_rows": 1}
            assert gradient[dist.get_rank()].tolist() == [260] * 64


class TestOneRank(DistributedTest):
    world_size = 1

    def test_a_group_of_one_sends_nothing_and_makes_a_pass_only_to_check(self):
        initialize_model_parallel()
        for options, overlap, check in itertools.product([{}, SHARDED, FP32_SUMS], *[(0, 1)] * 2):
            ddp = wrap(Known(), overlap_grad_reduce=overlap, check_for_nan_in_grad=check, **options)
            with Observed() as seen, bucket_kernel_calls(KERNELS) as calls:
                buckets = len(train(ddp))
            assert (seen.collectives, "mul_" in seen.operators) == ([], False)
            assert calls == ({"scale_and_square": 3 * buckets} if check else {})

    def test_older_arguments_by_keyword_lay_the_parameters_end_to_end(self):
        params = [torch.nn.Parameter(torch.ones(size)) for size in (3, 5)]
        arguments = {"params": params, "param_data": None, "grad_data": torch.ones(8)}
        arguments |= {"offset": 64, "numel_unpadded": 8, "gradient_scaling_factor": 1.0}
        bucket = _ParamAndGradBucket(**arguments, bucket_id=1)
        assert [bucket.param_to_index[param] for param in params] == [(0, 3), (3, 8)]
        with pytest.raises(TypeError, match="bucket_id"):
            _ParamAndGradBucket(**arguments)

    @pytest.mark.parametrize(
        "reason", ["float64", "not a plain number", "check_grads was replaced"]
    )
    def test_what_we_cannot_take_goes_to_stock_with_a_reason(self, reason):
        gradient = torch.ones(8, device=DEVICE, dtype=torch.float64 if "64" in reason else None)
        scale = torch.tensor(0.5) if "number" in reason else 0.5
        group = bare_group(gradient, scale=scale, check_for_nan_in_grad=True)
        if "check_grads" in reason:
            group.check_grads = mock.Mock()
        group.start_grad_sync()
        group.finish_grad_sync()
        assert set(group.buckets[0].grad_data.tolist()) == {0.5}
        assert reason in status_of(START).reason
        assert not status_of(START).ran


class TestOtherWrappers(DistributedTest):
    world_size = 1

    def test_the_status_says_that_fsdp_leaves_the_buckets_unused(self):
        from megatron.core.distributed import TorchFullyShardedDataParallel

        initialize_model_parallel()
        ddp = wrap(Known())
        assert status_of(START).reason == ""
        TorchFullyShardedDataParallel(ddp.config, ddp.ddp_config, torch.nn.Identity())
        row = status_of(START)
        assert row.reason.startswith("unused: TorchFullyShardedDataParallel reduces")
        assert not row.ran
