"""Compares an RL framework's function, patched and as it is, with each other and with float64."""

import contextlib
from unittest import mock

import mega_adapt
import pytest
import torch
from mega_adapt.ops.loss import rows
from mega_adapt.ops.rl import policy as ours
from megatron.core import parallel_state

from tests_extend.commons import forget_what_ran, initialize_model_parallel, status_of
from tests_extend.harness.machine import ON_GPU
from tests_extend.support.reference import (
    GRADIENT_TOLERANCE,
    LOSS_TOLERANCE,
    kernel_calls,
    policy,
    problem,
    shard,
)

KERNELS = "triton" if ON_GPU else "torch"
# Of the norm. In 16 bits, the frameworks' entropies do all their arithmetic in that type.
FROM_STOCK = {torch.float32: 2e-5, torch.float16: 1e-2, torch.bfloat16: 6e-2}


def tensor_parallel_groups():
    """TP1 and TP2, in a job of two ranks."""
    torch.compiler.set_stance("force_eager")  # verl's entropy would spend 20 s on compiling
    for size in 1, 2:
        initialize_model_parallel(size)
        yield parallel_state.get_tensor_model_parallel_group()


@contextlib.contextmanager
def served(target):
    """Fails unless the block runs this patch and our kernels, and leaves nothing to stock."""
    forget_what_ran()
    with kernel_calls(KERNELS) as calls:
        yield calls
    row = status_of(target, "rl")
    assert (row.state, row.ran, row.reason) == ("active", True, "")
    assert calls


@contextlib.contextmanager
def left_to_stock(target, reason):
    forget_what_ran()
    yield
    row = status_of(target, "rl")
    assert reason in row.reason
    assert not row.ran


def differentiated(function, *inputs):
    """The results that are not None, and each input's gradient for an upstream drawn for each."""
    leaves = [each.detach().clone().requires_grad_() for each in inputs]
    results = function(*(leaf.clone() for leaf in leaves))  # stock overwrites its logits
    results = [results] if torch.is_tensor(results) else [r for r in results if r is not None]
    draw = torch.Generator().manual_seed(7)
    # They are exact in bf16, and a third are 0, as a prompt's are.
    upstreams = [torch.randint(-1, 2, r.shape, generator=draw).to(r) / 2 for r in results]
    trained = [pair for pair in zip(results, upstreams, strict=True) if pair[0].requires_grad]
    sum((result * upstream).sum() for result, upstream in trained).backward()
    return results, [leaf.grad for leaf in leaves]


def assert_near(found, wanted, tolerance):
    for mine, true in zip(found, wanted, strict=True):
        assert mine.shape == true.shape
        assert (mine.double() - true.double()).norm() <= tolerance * true.double().norm()


def assert_same_kind(ours, stock):
    kinds = [[(t.shape, t.dtype, t.requires_grad) for t in each] for each in (ours, stock)]
    assert kinds[0] == kinds[1]


def check(target, group, function, exact, shape=(2, 5), dtype=torch.float32, seed=0, **options):
    """`function(shard, labels)` must give what `exact(log_probs, entropy)` picks from float64's."""
    logits, labels, _ = problem(*shape, 2 * (20 + seed), dtype=dtype, seed=seed)
    mine = shard(logits, group)
    with served(target):
        results, (gradient,) = differentiated(lambda x: function(x, labels), mine)
    true, (true_gradient,) = differentiated(
        lambda x: exact(*policy(x, labels, **options)), logits.double()
    )
    for found, wanted in zip(results, true, strict=True):
        tolerance = LOSS_TOLERANCE if found.dtype == torch.float32 else GRADIENT_TOLERANCE[dtype]
        torch.testing.assert_close(found.double(), wanted, **tolerance)
    wanted = shard(true_gradient, group)
    torch.testing.assert_close(gradient.double(), wanted, **GRADIENT_TOLERANCE[dtype])

    with mega_adapt.stock(), kernel_calls(KERNELS) as calls:
        stock, stock_gradient = differentiated(lambda x: function(x, labels), mine)
    assert not calls
    assert_same_kind([*results, gradient], stock + stock_gradient)
    assert_near([*results, gradient], stock + stock_gradient, FROM_STOCK[dtype])


def check_verify(target, run):
    """`run()` differentiates a call. It passes `verify`, which stops it once ours is wrong."""
    mega_adapt.configure(verify=1000)
    run()
    assert "values within" in status_of(target, "rl").verified
    assert "gradients within" in status_of(target, "rl").verified

    tempered, gradient = ours.with_entropy, rows.gradient
    faults = {
        "values": mock.patch.object(ours, "with_entropy", lambda o, t, y: tempered(o, 2 * t, y)),
        "gradients": mock.patch.object(rows, "gradient", lambda *a: gradient(*a).mul_(1.2)),
    }
    for what, fault in faults.items():
        with fault, pytest.raises(mega_adapt.PatchError, match=f"the {what} of .*DISABLE=rl"):
            run()
    mega_adapt.configure(verify=0)
