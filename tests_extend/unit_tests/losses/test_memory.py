"""Whose memory backward writes to."""

import pytest
import torch
from mega_adapt import ops

from tests_extend.harness.machine import ON_GPU
from tests_extend.support.reference import check, expected, problem, running

OVERWRITTEN = "modified by an inplace operation"


def test_the_callers_logits_stay_untouched(kernels):
    logits, target, upstream = problem(4, 50)
    before = logits.clone()
    check(kernels, logits, target, upstream)
    assert torch.equal(logits, before)


def test_inplace_backward_writes_only_in_backward_and_only_to_the_logits(kernels):
    wide, _, upstream = problem(4, 150)
    before, target = wide.clone(), problem(4, 50)[1]
    logits = wide[:, 50:100].detach().requires_grad_()
    with running(kernels):
        loss = ops.cross_entropy(logits, target, inplace_backward=True)
        assert torch.equal(wide, before)
        (gradient,) = torch.autograd.grad(loss, logits, upstream)
    assert gradient.data_ptr() == logits.data_ptr()
    assert (wide != before).any(0).tolist() == [False] * 50 + [True] * 50 + [False] * 50


@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize("ours_first", [False, True])
def test_a_second_loss_on_the_logits_is_right_or_an_autograd_error(kernels, inplace, ours_first):
    leaf, target, upstream = problem(4, 50)
    wanted = expected(leaf, target, upstream)[1] + 2 * leaf
    logits = leaf.requires_grad_() * 1
    terms = [
        lambda: logits.square().sum(),
        lambda: ops.cross_entropy(logits, target, inplace_backward=inplace) @ upstream,
    ]
    total = sum(term() for term in (terms[::-1] if ours_first else terms))
    if inplace and not ours_first:  # backward runs last to first, so the square reads after us
        with pytest.raises(RuntimeError, match=OVERWRITTEN):
            total.backward()
    else:
        total.backward()
        torch.testing.assert_close(leaf.grad, wanted.float())


@pytest.mark.parametrize("inplace", [False, True])
def test_backward_twice_is_right_or_an_autograd_error(kernels, inplace):
    leaf, target, upstream = problem(4, 50)
    wanted = expected(leaf, target, upstream)[1]
    loss = ops.cross_entropy(leaf.requires_grad_() * 1, target, inplace_backward=inplace)
    loss.backward(upstream, retain_graph=True)
    if inplace:
        with pytest.raises(RuntimeError, match=OVERWRITTEN):
            loss.backward(upstream)
    else:
        loss.backward(upstream)
        torch.testing.assert_close(leaf.grad, 2 * wanted.float())


@pytest.mark.skipif(not ON_GPU, reason="needs a GPU")
def test_in_place_takes_under_one_percent_more_memory_and_never_syncs():
    logits, target, upstream = problem(1024, 16032, dtype=torch.bfloat16)
    logits.requires_grad_()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    torch.cuda.set_sync_debug_mode("error")
    try:
        ops.cross_entropy(logits, target, inplace_backward=True).backward(upstream)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.cuda.max_memory_allocated() - before < logits.nbytes / 100
