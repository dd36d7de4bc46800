"""The loss in float64 torch on unsharded logits, and the comparison with it."""

import collections
import contextlib
from unittest import mock

import torch
import torch.distributed as dist
from mega_adapt import ops
from mega_adapt.kernels.loss import in_torch, in_triton

from tests_extend.harness.machine import DEVICE, ON_GPU

DTYPES = [torch.float32, torch.float16, torch.bfloat16]
LOSS_TOLERANCE = {"rtol": 1e-5, "atol": 1e-6}
GRADIENT_TOLERANCE = {
    torch.float32: {"rtol": 1e-5, "atol": 1e-6},
    torch.float16: {"rtol": 1e-3, "atol": 1e-6},
    torch.bfloat16: {"rtol": 1e-2, "atol": 1e-6},
}


def problem(*shape, dtype=torch.float32, spread=3.0, seed=0):
    """Logits, labels and an upstream gradient, the same on every rank."""
    generator = torch.Generator().manual_seed(seed)
    logits = (torch.randn(shape, generator=generator) * spread).to(dtype)
    target = torch.randint(shape[-1], shape[:-1], generator=generator)
    upstream = torch.randn(shape[:-1], generator=generator)
    return logits.to(DEVICE), target.to(DEVICE), upstream.to(DEVICE)


def expected(
    logits,
    target,
    upstream,
    logit_scale=1.0,
    softcap=None,
    z_loss=0.0,
    vocab_size=None,
    **torch_options,
):
    leaf = logits.detach().double().requires_grad_()
    x = leaf[..., :vocab_size] * logit_scale
    if softcap:
        x = softcap * torch.tanh(x / softcap)
    x, labels = x.reshape(-1, x.size(-1)), target.reshape(-1).long()
    loss = torch.nn.functional.cross_entropy(x, labels, reduction="none", **torch_options)
    if z_loss:
        counted = labels != torch_options.get("ignore_index", -100)
        loss = loss + z_loss * x.logsumexp(-1).square() * counted
    loss = loss.view(target.shape)
    return loss.detach(), torch.autograd.grad(loss, leaf, upstream.double())[0]


def policy(logits, target, temperature=1.0, logit_scale=1.0, softcap=None, vocab_size=None):
    """Log-probabilities and entropies, in the logits' type."""
    x = logits[..., :vocab_size] * logit_scale
    if softcap:
        x = softcap * torch.tanh(x / softcap)
    temperature = temperature[..., None] if torch.is_tensor(temperature) else temperature
    everyones = (x / temperature).log_softmax(-1)
    entropy = -(everyones.exp() * everyones.where(everyones > -torch.inf, 0)).sum(-1)
    log_probs = everyones.gather(-1, target.clamp(min=0)[..., None]).squeeze(-1)
    return log_probs.where(target >= 0, 0), entropy.where(target >= 0, 0)


def shard(tensor, group):
    """This rank's columns."""
    return tensor if group is None else tensor.chunk(group.size(), -1)[group.rank()]


def differentiate(loss_function, logits, upstream):
    leaf = logits.detach().requires_grad_()
    loss = loss_function(leaf)
    return loss.detach(), torch.autograd.grad(loss, leaf, upstream)[0]


def assert_matches(actual, wanted, group=None):
    (loss, gradient), (wanted_loss, wanted_gradient) = actual, wanted
    assert loss.dtype == torch.float32
    torch.testing.assert_close(loss.double(), wanted_loss.double(), **LOSS_TOLERANCE)
    assert_gradient_matches(gradient, shard(wanted_gradient, group))


def assert_gradient_matches(found, wanted):
    dtype, found, wanted = found.dtype, found.double(), wanted.double()
    torch.testing.assert_close(found, wanted, **GRADIENT_TOLERANCE[dtype])
    if dtype == torch.float32:
        return
    # Most entries lie below the atol that the label's p - 1 needs, so each is held to one rounding.
    # Triton's interpreter truncates instead. A few in a row may be differences that cancel.
    limits = torch.finfo(dtype)
    rounding = limits.eps / (2 if ON_GPU else 1) + 1e-4
    underflow = max(limits.smallest_normal * limits.eps, 1e-30)
    wrong = (found - wanted).abs() > rounding * wanted.abs() + underflow
    assert (wrong.sum(-1) <= 1 + found.size(-1) // 200).all(), f"{wrong.sum()} entries are off"


def check(kernels, logits, target, upstream, group=None, inplace_backward=False, **options):
    """Compares `ops.cross_entropy` with the reference, and returns its loss and gradient."""
    wanted = expected(logits, target, upstream, **options)
    with running(kernels):
        actual = differentiate(
            lambda x: ops.cross_entropy(
                x, target, group=group, inplace_backward=inplace_backward, **options
            ),
            shard(logits, group),
            upstream,
        )
    assert actual[1].dtype == logits.dtype
    assert_matches(actual, wanted, group)
    return actual


@contextlib.contextmanager
def counting(module, names):
    """Counts calls without keeping their arguments, which would hold on to the logits."""
    calls = collections.Counter()

    def counted(name, function):
        def call(*args, **kwargs):
            calls[name] += 1
            return function(*args, **kwargs)

        return call

    with mock.patch.multiple(module, **{n: counted(n, getattr(module, n)) for n in names}):
        yield calls


def kernel_calls(kernels):
    return counting({"torch": in_torch, "triton": in_triton}[kernels], in_triton.__all__)


@contextlib.contextmanager
def running(kernels):
    """Fails unless the block runs these kernels, forward and backward."""
    with kernel_calls(kernels) as calls:
        yield
    if not calls["loss_and_gradient"]:
        assert calls["whole_loss"] or calls["combined_loss"], f"no {kernels} forward ran"
        assert calls["gradient"], f"no {kernels} backward ran"


def assert_same_on_all_ranks(tensor, group):
    everyones = [torch.empty_like(tensor) for _ in range(group.size())]
    dist.all_gather(everyones, tensor.contiguous(), group=group)
    assert all(torch.equal(other, tensor) for other in everyones)
