"""The installed verl's functions, patched and as they are, at TP1 and TP2.

Importing verl takes seconds and changes the process, so one test runs every check below it.
"""

import functools
import pickle
import random
from unittest import mock

import mega_adapt
import pytest
import torch
import torch.distributed as dist
from mega_adapt._engine import lookup

from tests_extend.commons import status_of
from tests_extend.harness.machine import DEVICE, ON_GPU
from tests_extend.support import frameworks
from tests_extend.support.frameworks import assert_near, differentiated, left_to_stock, served
from tests_extend.support.reference import DTYPES, policy, problem, shard
from tests_extend.unit_tests.common import DistributedTest

pytestmark = pytest.mark.skipif(not lookup.find_spec("verl"), reason="verl is not installed")

LOG_PROBS = "vocab_parallel_log_probs_from_logits"
ENTROPY = "vocab_parallel_entropy"
# Of the norm. verl's fused head rounds only its gradients, and its chunked head its logits too.
FUSED_TOLERANCE = {torch.float32: 2e-5, torch.bfloat16: 5e-3}
HEAD_TOLERANCE = {torch.float32: 2e-5, torch.bfloat16: 2e-2}


class TestFunctions(DistributedTest):
    fresh = True

    def test_they_give_verls_values_and_gradients(self):
        # The feature comes on after this module took its references, as under a late import.
        mega_adapt.configure(disable="rl")
        global verl, linear_cross_entropy, vocab_parallel_entropy, FusedLinearForPPO
        from verl.utils.experimental.torch_functional import FusedLinearForPPO
        from verl.utils.kernel.linear_cross_entropy import linear_cross_entropy
        from verl.utils.megatron import tensor_parallel as verl
        from verl.utils.megatron.tensor_parallel import vocab_parallel_entropy

        held = functools.partial(verl.vocab_parallel_entropy_with_chunking)
        mega_adapt.configure(disable=None)
        assert "held by a partial" in status_of(held.func.__name__, "rl").reason
        assert pickle.loads(pickle.dumps(linear_cross_entropy)) is linear_cross_entropy  # for Ray

        for group in frameworks.tensor_parallel_groups():
            random_shapes_and_types(group)
            labels_outside_the_vocabulary_get_nothing(group)
            the_gradient_takes_the_logits_memory_unless_they_are_held(group)
            stocks_entropy_may_edit_16_bit_logits_before_our_backward(group)
            the_fused_head_leaves_the_sum_over_shards_to_its_caller(group)
            verify_compares_with_verl(group)
        the_chunked_head_of_fsdp()
        what_we_cannot_serve_goes_to_verl()
        a_helper_that_one_rank_replaced_is_called_there()
        a_replaced_helper_is_not_bypassed()


def log_probs(logits, labels):
    return verl.vocab_parallel_log_probs_from_logits(logits=logits, labels=labels)


def entropy(logits, _):
    return vocab_parallel_entropy(logits)


def chunked(logits, _):
    # With a second chunk, verl's own backward refuses logits that the first has edited.
    return verl.vocab_parallel_entropy_with_chunking(logits, chunk_size=logits.size(1))


def random_shapes_and_types(group):
    for seed in range(12):
        draw = random.Random(seed)
        shape = [draw.randint(1, 3), draw.randint(3, 9)]
        case = {"dtype": DTYPES[seed % 3], "seed": seed}
        check = functools.partial(frameworks.check, group=group, **case)
        check(LOG_PROBS, function=log_probs, exact=lambda p, _: p, shape=shape[seed % 2 :])
        check(ENTROPY, function=entropy, exact=lambda _, h: h, shape=shape[seed % 2 :])
        check(f"{ENTROPY}_with_chunking", function=chunked, exact=lambda _, h: h, shape=shape)


def labels_outside_the_vocabulary_get_nothing(group):
    logits, labels, _ = problem(2, 4, 40)
    labels[0, :3] = torch.tensor([-100, -1, 40])
    with served(LOG_PROBS):
        (found,), (gradient,) = differentiated(lambda x: log_probs(x, labels), shard(logits, group))
    torch.testing.assert_close(found, policy(logits, labels.where(labels < 40, -1))[0])
    assert not gradient[0, :3].any()


def the_gradient_takes_the_logits_memory_unless_they_are_held(group):
    whole, labels, _ = problem(2, 4, 40)
    for function in log_probs, entropy:
        for holds in True, False:
            logits, seen = shard(whole, group).clone().requires_grad_().clone(), []
            logits.register_hook(lambda gradient, seen=seen: seen.append(gradient.data_ptr()))
            result, address = function(logits, labels), logits.data_ptr()
            logits = logits if holds else None
            result.sum().backward()
            assert (seen == [address]) != holds
            assert not holds or torch.equal(logits, shard(whole, group))


def stocks_entropy_may_edit_16_bit_logits_before_our_backward(group):
    logits, labels, _ = problem(2, 4, 40, dtype=torch.bfloat16)

    def both(x):
        first = log_probs(x, labels)
        with mega_adapt.stock():
            return first, entropy(x, labels)

    with served(LOG_PROBS):
        _, found = differentiated(both, shard(logits, group))
    _, (true,) = differentiated(lambda x: policy(x, labels), logits.double())
    assert_near(found, [shard(true, group)], frameworks.FROM_STOCK[torch.bfloat16])


def head_problem(dtype, tokens=(37, 1)):
    draw = torch.Generator().manual_seed(0)
    hidden = torch.randn(*tokens, 128, generator=draw)  # verl's kernel needs a multiple of 128
    weight = torch.randn(512, 128, generator=draw) / 8
    labels = torch.randint(512, tokens, generator=draw)
    return hidden.to(DEVICE, dtype), weight.to(DEVICE, dtype), labels.to(DEVICE)


def the_fused_head_leaves_the_sum_over_shards_to_its_caller(group):
    for dtype, budget in (torch.float32, 1024), (torch.float32, 0.02), (torch.bfloat16, 0.01):
        mega_adapt.configure(head_memory_mib=budget)
        hidden, weight, labels = head_problem(dtype)
        rows = shard(weight.T, group).T.contiguous()

        def fused(hidden, weight, labels=labels):  # [s, 1, h] with [1, s], as its engine calls it
            return linear_cross_entropy(hidden, weight, labels.T, 0.7, "none", group)

        def exact(hidden, weight, labels=labels):
            return policy(hidden[:, 0] @ weight.T, labels[:, 0], 0.7)

        with served("linear_cross_entropy"):
            results, gradients = differentiated(fused, hidden, rows)
        if ON_GPU and dtype == torch.bfloat16:  # verl's kernel needs a GPU, and uses TF32 for fp32
            with mega_adapt.stock():
                stock, stock_gradients = differentiated(fused, hidden, rows)
            frameworks.assert_same_kind(results + gradients, stock + stock_gradients)
            assert_near(results, stock, FUSED_TOLERANCE[torch.float32])
            assert_near(gradients, stock_gradients, FUSED_TOLERANCE[dtype])
        true, (of_hidden, of_weight) = differentiated(exact, hidden.double(), weight.double())
        dist.all_reduce(gradients[0], group=group)
        assert_near(results, true, FUSED_TOLERANCE[torch.float32])
        assert_near(gradients, [of_hidden, shard(of_weight.T, group).T], FUSED_TOLERANCE[dtype])


def the_chunked_head_of_fsdp():
    for dtype, tokens in (torch.float32, (3, 7)), (torch.float32, (9,)), (torch.bfloat16, (2, 9)):
        hidden, weight, labels = head_problem(dtype, tokens)
        head = functools.partial(FusedLinearForPPO(8), input_ids=labels, temperature=0.7)
        with served("FusedLinearForPPO.forward"):
            results, gradients = differentiated(head, hidden, weight)
        with mega_adapt.stock():
            stock, stock_gradients = differentiated(head, hidden, weight)
        frameworks.assert_same_kind(results + gradients, stock + stock_gradients)
        assert_near(results + gradients, stock + stock_gradients, HEAD_TOLERANCE[dtype])
        true, true_gradients = differentiated(
            lambda h, w, labels=labels: policy(h @ w.T, labels, 0.7),
            hidden.double(),
            weight.double(),
        )
        assert_near(results + gradients, true + true_gradients, HEAD_TOLERANCE[dtype])
    frameworks.check_verify("forward", lambda: differentiated(head, hidden, weight))


def verify_compares_with_verl(group):
    for dtype in torch.float32, torch.bfloat16:
        logits, labels, _ = problem(2, 9, 40, dtype=dtype, spread=12)
        labels[1, 2] = -100
        for target, function in (LOG_PROBS, log_probs), (ENTROPY, entropy):
            call = functools.partial(
                function, **{"labels" if function is log_probs else "_": labels}
            )
            run = functools.partial(differentiated, call, shard(logits, group))
            frameworks.check_verify(target, run)
    if ON_GPU:
        hidden, weight, labels = head_problem(torch.bfloat16)
        rows = shard(weight.T, group).T.contiguous()
        frameworks.check_verify(
            "linear_cross_entropy",
            lambda: differentiated(
                lambda h, w: linear_cross_entropy(h, w, labels.T, 0.7, "none", group), hidden, rows
            ),
        )


def what_we_cannot_serve_goes_to_verl():
    logits, labels, _ = problem(3, 40)
    with left_to_stock(ENTROPY, "float64"):
        found = vocab_parallel_entropy(shard(logits.double(), dist.group.WORLD))
    torch.testing.assert_close(found, policy(logits.double(), labels)[1])
    hidden, weight, labels = head_problem(torch.float32, (5,))
    with left_to_stock("FusedLinearForPPO.forward", "temperature"):
        found = FusedLinearForPPO()(hidden, weight, labels, torch.tensor(2.0))
    torch.testing.assert_close(found, policy(hidden @ weight.T, labels, 2.0))


def a_helper_that_one_rank_replaced_is_called_there():
    logits, labels, _ = problem(3, 40)
    original, calls = verl._VocabParallelEntropy.forward, []

    def forward(ctx, shard):
        calls.append(shard)
        return original(ctx, shard)

    theirs = staticmethod(forward if dist.get_rank() == 0 else original)
    replaced = mock.patch.object(verl._VocabParallelEntropy, "forward", theirs)
    with replaced, left_to_stock(ENTROPY, "has replaced _VocabParallelEntropy.forward"):
        found = entropy(shard(logits, dist.group.WORLD).clone(), labels)
    torch.testing.assert_close(found, policy(logits, labels)[1])
    assert len(calls) == (dist.get_rank() == 0)


def a_replaced_helper_is_not_bypassed():
    logits, labels, _ = problem(3, 40)
    mega_adapt.register_patch(
        "megatron.core.tensor_parallel:vocab_parallel_cross_entropy",
        lambda original: lambda **arguments: 2 * original(**arguments),
    )
    with left_to_stock(LOG_PROBS, "has replaced vocab_parallel_cross_entropy"):
        found = log_probs(shard(logits, dist.group.WORLD).clone(), labels)
    torch.testing.assert_close(found, 2 * policy(logits, labels)[0])
