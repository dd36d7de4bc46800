"""Inputs for the fused head, and its comparison with a float64 projection and loss."""

import contextlib

import mega_adapt
import torch
from mega_adapt import ops
from mega_adapt._engine import settings

from tests_extend.harness.machine import DEVICE, ON_GPU
from tests_extend.support.reference import expected, running

KERNELS = "triton" if ON_GPU else "torch"
# Of the whole tensor's norm. In 16 bits, the logits and their gradient are rounded on the way.
TOLERANCE = {torch.float32: 2e-6, torch.float16: 2e-3, torch.bfloat16: 1e-2}


@contextlib.contextmanager
def budget(mib):
    """At 0, a chunk has 8 rows."""
    before = settings.current.head_memory_mib
    mega_adapt.configure(head_memory_mib=mib)
    try:
        yield
    finally:
        mega_adapt.configure(head_memory_mib=before)


def head_problem(*tokens, size=16, vocab=96, dtype=torch.float32, seed=0):
    """Hidden states, weight, labels and an upstream gradient, the same on every rank."""
    generator = torch.Generator().manual_seed(seed)
    hidden = torch.randn(*tokens, size, generator=generator).to(dtype)
    weight = (torch.randn(vocab, size, generator=generator) / size**0.5).to(dtype)
    target = torch.randint(vocab, tokens, generator=generator)
    upstream = torch.randn(tokens, generator=generator)
    return [each.to(DEVICE) for each in (hidden, weight, target, upstream)]


def unfused(hidden, weight, target, upstream, **options):
    hidden, weight = hidden.detach().double(), weight.detach().double()
    loss, gradient = expected(hidden @ weight.T, target, upstream, **options)
    flat = gradient.reshape(-1, len(weight)).T @ hidden.reshape(-1, weight.size(1))
    return loss, gradient @ weight, flat


def assert_near(found, wanted, dtype):
    for mine, true in zip(found, wanted, strict=True):
        assert mine.shape == true.shape
        assert (mine.double() - true).norm() <= TOLERANCE[dtype] * true.norm()


def leaves(*tensors):
    return [each.detach().requires_grad_() for each in tensors]


def part(tensor, group):
    return tensor if group is None else tensor.chunk(group.size())[group.rank()]


def check_head(
    kernels,
    problem,
    reduction="none",
    group=None,
    sequence_parallel=False,
    ours=ops.linear_cross_entropy,
    **options,
):
    """With a reduction, the upstream gradient serves as token weights, and 3 takes its place."""
    hidden, weight, target, upstream = problem
    shares, given = upstream, {"reduction": reduction}
    if reduction != "none":
        given["token_weights"] = shares = upstream.abs()
    if reduction == "mean" and (total := shares[target != -100].double().sum()):
        shares = shares / total
    loss, of_hidden, of_weight = unfused(hidden, weight, target, shares.double() * 3, **options)
    split = group if sequence_parallel else None
    mine = leaves(part(hidden, split), part(weight, group))
    with running(kernels):
        found = ours(
            *mine, target, group=group, sequence_parallel=sequence_parallel, **given, **options
        )
        (found * 3).backward(upstream if reduction == "none" else None)
    wanted = loss if reduction == "none" else (loss * shares).sum()
    results = found, mine[0].grad, mine[1].grad
    assert found.dtype == torch.float32
    assert_near(results, (wanted, part(of_hidden, split), part(of_weight, group)), hidden.dtype)
    return results
