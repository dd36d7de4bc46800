"""Entropy and log-probabilities."""

import math
from functools import partial

import pytest
import torch
import torch.distributed as dist
from mega_adapt import ops
from megatron.core import tensor_parallel

from tests_extend.commons import initialize_model_parallel, status_of
from tests_extend.harness.machine import DEVICE, ON_GPU
from tests_extend.support.reference import (
    DTYPES,
    LOSS_TOLERANCE,
    assert_gradient_matches,
    assert_same_on_all_ranks,
    differentiate,
    policy,
    problem,
    running,
    shard,
)
from tests_extend.unit_tests.common import DistributedTest
from tests_extend.unit_tests.losses.test_sharded import collectives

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
    assert_gradient_matches(found_gradient, shard(gradient, group))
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
    for temperature in 0.5, torch.linspace(0.5, 2, 4, device=DEVICE):
        kernels = "triton" if ON_GPU else "torch"
        check(kernels, *problem(4, 50), ours=compiled, temperature=temperature)
    compiled = torch.compile(ops.entropy, fullgraph=True, backend="aot_eager")
    logits, _, upstream = problem(4, 50)
    found, wanted = (differentiate(each, logits, upstream) for each in (compiled, ops.entropy))
    assert all(map(torch.equal, found, wanted))


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_temperature_per_token_is_as_dividing_each_row_first(kernels, dtype):
    logits, target, upstream = problem(3, 2, 90, dtype=dtype)
    temperature = torch.linspace(0.5, 2, 6, device=DEVICE).view(2, 3).T
    target %= 70
    target[0, 0] = -100
    for options in {}, OPTIONS:
        check(kernels, logits, target, upstream, **options | {"temperature": temperature})


def test_a_temperature_may_be_shared_along_a_dimension_or_shaped_to_divide_the_logits():
    logits, target, _ = problem(2, 2, 50)
    each = torch.tensor([[0.5], [2.0]], device=DEVICE)
    for given in each, each[..., None], each.bfloat16(), each.double().cpu(), each.T, each[0, 0]:
        full = (given[..., 0] if given.dim() == 3 else given).to(each).expand(2, 2)
        wanted = policy(logits, target, full)
        torch.testing.assert_close(ops.entropy(logits, temperature=given), wanted[1])


def test_an_ignored_token_may_have_any_temperature(kernels):
    logits, target, upstream = problem(4, 50)
    target[1:] = -100
    temperature = torch.tensor([0.7, 0, math.nan, -1], device=DEVICE)
    found, wanted = (
        both_ways(
            partial(ops.log_probs_and_entropy, target=target, temperature=t), logits, upstream
        )
        for t in (temperature, 0.7)
    )
    torch.testing.assert_close(found, wanted)


@pytest.mark.parametrize("value", [0, -1, math.inf, math.nan])
def test_a_bad_temperature_is_named(kernels, value):
    # On a GPU, a bad entry is a device-side assertion, which test_sharded.py covers.
    for temperature in [value, torch.tensor([1, value])][: 1 if ON_GPU else 2]:
        with pytest.raises(ValueError, match="temperature must be positive"):
            ops.entropy(torch.zeros(2, 3), temperature=temperature)


@pytest.mark.parametrize("shape", [(2,), (3, 2), (2, 2, 3), (1, 1, 1, 1)])
def test_a_temperature_that_could_mean_other_tokens_is_refused(shape):
    with pytest.raises(ValueError, match=r"tokens' shape, \[2, 2\]"):
        ops.entropy(torch.zeros(2, 2, 3), temperature=torch.ones(shape))


def test_a_learned_temperature_is_refused_since_it_would_not_learn():
    with pytest.raises(TypeError, match="temperature must be detached"):
        ops.entropy(torch.zeros(2, 3), temperature=torch.ones(2, requires_grad=True))


class TestTwoShards(DistributedTest):
    world_size = 2

    def test_a_shard_that_is_all_masked_or_all_padding(self, kernels):
        logits, target, upstream = problem(3, 160)
        target %= 70
        logits[0, 80:] = -torch.inf
        for options in {}, OPTIONS, {"temperature": upstream.abs() + 0.5}:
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

    @pytest.mark.slow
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
