"""Parameters that get no gradient, or get one too late."""

import random

import pytest
import torch
import torch.distributed as dist

from tests_extend.commons import initialize_model_parallel, status_of
from tests_extend.support.buckets import (
    SIZES,
    Known,
    Observed,
    assert_mean,
    backward,
    gradients_for,
    wrap,
)
from tests_extend.unit_tests.common import DistributedTest

SHARDED = {"use_distributed_optimizer": True}
MODES = {
    "no overlap": {"overlap_grad_reduce": False},
    "all-reduce": {},
    "fp32 accumulation": {**SHARDED, "reduce_scatter_with_fp32_accumulation": True},
    "two instances": {**SHARDED, "num_distributed_optimizer_instances": 2},
}


def only(names, gradients):
    return {name: gradients[name] for name in names}


def step(ddp, names):
    """Returns the sizes of the buckets that were sent during backward."""
    with Observed() as seen:
        backward(ddp, only(names, gradients_for(ddp)))
    ddp.finish_grad_sync()
    assert_mean(ddp, lambda rank: [only(names, gradients_for(ddp, rank=rank))])
    return [collective.elements for collective in seen.collectives]


class TestAnyUse(DistributedTest):
    world_size = 4

    @pytest.mark.parametrize("mode", MODES)
    @pytest.mark.slow_but("all-reduce")
    def test_each_rank_may_use_any_parameters_in_any_order_at_any_step(self, mode):
        options = {"overlap_grad_reduce": True, **MODES[mode]}
        instances = options.get("num_distributed_optimizer_instances", 1)
        initialize_model_parallel(num_distributed_optimizer_instances=instances)
        for seed in range(3):
            ddp = wrap(Known(), **options)
            for index in range(4):

                def microbatches_of(rank, ddp=ddp, at=(seed, index)):
                    pick = random.Random(repr((rank, at)))
                    uses = [pick.sample(list(SIZES), pick.choice([1, 4, 5, 5])) for _ in range(2)]
                    return [only(use, gradients_for(ddp, at, *use, rank=rank)) for use in uses]

                backward(ddp, *microbatches_of(dist.get_rank()))
                ddp.finish_grad_sync()
                assert_mean(ddp, microbatches_of)


class TestOverlap(DistributedTest):
    def test_buckets_start_in_backward_in_the_order_that_the_model_fills_them(self):
        initialize_model_parallel()
        ddp = wrap(Known(), overlap_grad_reduce=True)
        forward = ["small", "fourth", "second", "third", "first"]  # not the buffer's order
        assert step(ddp, forward) == []
        assert step(ddp, forward) == [2500, 128, 128, 107]

    def test_a_parameter_that_is_never_used_delays_its_own_bucket_alone(self):
        initialize_model_parallel()
        ddp = wrap(Known(), overlap_grad_reduce=True)
        used = [name for name in SIZES if name != "small"]
        assert [step(ddp, used) for _ in range(2)] == [[], [128, 128, 2500]]
        assert "small got no gradient" in status_of("register_grad_ready").reason
        assert step(ddp, SIZES) == [128, 128, 2500, 107]

    def test_a_gradient_after_its_reduction_began_is_an_error_with_its_name(self):
        initialize_model_parallel()
        ddp = wrap(Known(), overlap_grad_reduce=True)
        step(ddp, SIZES)
        backward(ddp, gradients_for(ddp))
        with pytest.raises(RuntimeError, match=r"third got a gradient after.*no_sync"):
            ddp(only(["third"], gradients_for(ddp))).backward()
        ddp.finish_grad_sync()

    def test_finishing_a_second_backward_pass_of_one_step_is_an_error(self):
        initialize_model_parallel()
        ddp = wrap(Known(), overlap_grad_reduce=True)
        step(ddp, SIZES)
        ddp(gradients_for(ddp)).backward()  # dropped by the next step, so it does no harm
        step(ddp, SIZES)
        ddp(gradients_for(ddp)).backward()
        with pytest.raises(RuntimeError, match=r"(fourth|small) got a gradient after.*no_sync"):
            ddp.finish_grad_sync()

    def test_a_group_finished_alone_names_what_it_lacks(self):
        initialize_model_parallel()
        ddp = wrap(Known(), overlap_grad_reduce=True)
        step(ddp, SIZES)
        backward(ddp, only(["fourth"], gradients_for(ddp)))
        with pytest.raises(AssertionError, match="small has none"):
            ddp.bucket_groups[0].finish_grad_sync()

    def test_a_gradient_of_none_is_an_error_with_its_name(self):
        class Dropping(torch.autograd.Function):
            forward = staticmethod(lambda context, weight: weight.sum())
            backward = staticmethod(lambda context, gradient: None)

        initialize_model_parallel()
        ddp = wrap(Known(), overlap_grad_reduce=True)
        with pytest.raises(AssertionError, match=r"second: param\.grad being None"):
            Dropping.apply(ddp.module.second).backward()
