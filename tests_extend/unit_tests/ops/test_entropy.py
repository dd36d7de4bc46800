"""Entropy and log-probabilities."""

import math

import pytest
import torch
import torch.distributed as dist
from mega_adapt import ops
from megatron.core import tensor_parallel

from tests_extend.commons import initialize_model_parallel, status_of
from tests_extend.machine import DEVICE, ON_GPU
from tests_extend.reference import (
    DTYPES,
    GRADIENT_TOLERANCE,
    LOSS_TOLERANCE,
    assert_same_on_all_ranks,
    policy,
    problem,
    running,
    shard,
)
from tests_extend.unit_tests.common import DistributedTest
from tests_extend.unit_tests.ops.test_sharded import collectives

OPTIONS = {"temperature": 0.7, "logit_scale": 1.3, "softcap": 9.0, "vocab_size": 70}


def both_ways(function, logits, upstream):
    leaf = logits.detach().requires_grad_()
    results = function(leaf)
    upstreams = [each.to(results[0].dtype) for each in (upstream, upstream.cos())]
    return *results, torch.autograd.grad(results, leaf, upstreams)[0]


def check(kernels, logits, target, upstream, group=None, ours=ops.log_probs_and_entropy, **options):
    *wanted, gradient = both_ways(lambda x: policy(x, target, **options), logits.double(), upstream)
    mine = shard(logits, group)
    before = mine.clone()
    with running(kernels):
        *found, found_gradient = both_ways(
            lambda x: ours(x, target, group=group, **options), mine, upstream
        )
    assert torch.equal(mine, before)
    torch.testing.assert_close(found, [each.float() for each in wanted], **LOSS_TOLERANCE)
    tolerance = GRADIENT_TOLERANCE[logits.dtype]
    torch.testing.assert_close(found_gradient.double(), shard(gradient, group), **tolerance)
    return found


@pytest.mark.parametrize("dtype", DTYPES)
def test_both_results_and_their_gradient_match_float64(kernels, dtype):
    logits, target, upstream = problem(2, 2, 90, dtype=dtype)
    target %= 70
    target[0, 0] = -100
    check(kernels, logits, target, upstream, **OPTIONS)


def test_masked_entries_and_peaks_that_rise_along_a_long_row(kernels):
    logits, target, upstream = problem(3, 17000)
    logits[0, :9000] = -torch.inf
    logits[1] += torch.linspace(0, 8, 17000, device=DEVICE)
    logits[2, :-1] = -torch.inf
    _, entropy = check(kernels, logits, target.fill_(16999), upstream)
    assert entropy[2] == 0


def test_a_large_offset_costs_no_precision(kernels):
    logits, target, upstream = problem(2, 64, spread=0)
    _, entropy = check(kernels, logits + 1e6, target, upstream)
    assert entropy.tolist() == pytest.approx([math.log(64)] * 2)


def test_entropy_alone_needs_no_label_to_be_unmasked(kernels):
    logits, target, upstream = problem(3, 50)
    logits[:, 0] = -torch.inf
    exact, leaf = logits.double().requires_grad_(), logits.requires_grad_()
    wanted = policy(exact, target, temperature=2.0)[1]
    wanted.backward(upstream.double())
    with running(kernels):
        found = ops.entropy(leaf, temperature=2.0)
        found.backward(upstream)
    torch.testing.assert_close((found, leaf.grad), (wanted.float(), exact.grad.float()))


@pytest.mark.parametrize("order", [1, -1])
def test_two_calls_on_one_tensor_in_either_order(order):
    def separately(x, target, group):
        calls = [lambda: -ops.cross_entropy(x, target), lambda: ops.entropy(x)]
        return [call() for call in calls[::order]][::order]

    check("triton" if ON_GPU else "torch", *problem(4, 50), ours=separately)


def test_inplace_backward_takes_the_logits_memory():
    logits, target, upstream = problem(4, 50)
    wanted = both_ways(lambda x: ops.log_probs_and_entropy(x, target), logits, upstream)
    found = both_ways(
        lambda x: ops.log_probs_and_entropy(x, target, inplace_backward=True), logits, upstream
    )
    assert all(map(torch.equal, found, wanted))
    assert found[2].data_ptr() == logits.data_ptr()


def test_it_compiles_whole():
    compiled = torch.compile(ops.log_probs_and_entropy, fullgraph=True, backend="aot_eager")
    check("triton" if ON_GPU else "torch", *problem(4, 50), ours=compiled, temperature=0.5)


@pytest.mark.parametrize("temperature", [0, -1, math.inf, math.nan, torch.tensor(1.0)])
def test_a_bad_temperature_is_named(temperature):
    with pytest.raises((TypeError, ValueError), match="temperature must be"):
        ops.entropy(torch.zeros(2, 3), temperature=temperature)


class TestTwoShards(DistributedTest):
    world_size = 2

    def test_a_shard_that_is_all_masked_or_all_padding(self, kernels):
        logits, target, upstream = problem(3, 160)
        target %= 70
        logits[0, 80:] = -torch.inf
        for options in {}, OPTIONS:
            found = check(kernels, logits, target, upstream, dist.group.WORLD, **options)
            assert_same_on_all_ranks(torch.stack(found), dist.group.WORLD)

    def test_one_collective_in_forward_and_none_in_backward(self):
        initialize_model_parallel(2)
        logits, target, _ = problem(4, 60)
        mine = shard(logits, dist.group.WORLD).requires_grad_()
        function = tensor_parallel.vocab_parallel_log_probs_and_entropy
        results, forward = collectives(lambda: function(mine, target, temperature=0.5))
        _, backward = collectives(sum(results).sum().backward)
        assert (len(forward), backward) == (1, [])
        torch.testing.assert_close(results, policy(logits, target, temperature=0.5))

    def test_a_full_vocabulary_in_column_slices_at_default_tolerances(self):
        initialize_model_parallel(2)
        logits, _, upstream = problem(256, 155136, spread=1.0)
        mine = shard(logits, dist.group.WORLD).requires_grad_()
        assert not mine.is_contiguous()
        found = tensor_parallel.vocab_parallel_entropy(mine)
        found.backward(upstream)
        assert status_of("vocab_parallel_entropy").ran
        for rows in torch.arange(256, device=DEVICE).split(32):
            whole = logits[rows].double().requires_grad_()
            wanted = whole.logsumexp(-1) - (whole.softmax(-1) * whole).sum(-1)
            wanted.backward(upstream[rows].double())
            torch.testing.assert_close(found[rows], wanted.float())
            torch.testing.assert_close(mine.grad[rows], shard(whole.grad, dist.group.WORLD).float())
