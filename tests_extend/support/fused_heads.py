"""Runs the head's own products at any size, and compares with float64 on the same 16-bit logits."""

import contextlib
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch
import triton.language as tl
from mega_adapt.kernels.head import forward, in_torch, in_triton
from mega_adapt.ops.head import fused
from triton.runtime import interpreter

from tests_extend.harness.machine import DEVICE, ON_GPU
from tests_extend.support.reference import counting


def _range(*bounds, **hints):
    return range(*(n.handle.data.item() if hasattr(n, "handle") else int(n) for n in bounds))


def _values(handle):
    if handle.dtype.scalar != tl.bfloat16:
        return handle.data
    return (handle.data.astype(np.uint32) << 16).view(np.float32)


def _dot(builder, left, right, sums, *_):
    product = _values(left).astype(np.float64) @ _values(right).astype(np.float64)
    return interpreter.TensorHandle((product + sums.data).astype(np.float32), tl.float32)


def _cast(builder, source, kind, cast=interpreter.InterpreterBuilder.cast_impl):
    if kind.scalar != tl.bfloat16:
        return cast(builder, source, kind)
    bits = torch.from_numpy(source.data.copy()).bfloat16().view(torch.uint16).numpy()
    return interpreter.TensorHandle(bits, tl.bfloat16)


@contextlib.contextmanager
def _interpreter_as_a_gpu():
    """It can neither multiply bf16, nor round to it, nor loop to a run-time bound."""
    patch_core = interpreter._patch_lang_core

    def with_ranges(language, *scope):
        patch_core(language, *scope)
        language.range = _range

    with (
        mock.patch.multiple(interpreter.InterpreterBuilder, create_dot=_dot, cast_impl=_cast),
        mock.patch.object(interpreter, "_patch_lang_core", with_ranges),
        mock.patch.object(forward, "range", _range, create=True),
        mock.patch.object(interpreter.TensorDescHandle, "validate"),  # 3.4 takes elements for bytes
        np.errstate(all="ignore"),
    ):
        yield


@contextlib.contextmanager
def fusing(kernels, chosen=True):
    """Counts the calls of the head's kernels."""
    with (
        mock.patch.object(fused, "is_faster", return_value=chosen),
        contextlib.nullcontext() if ON_GPU else _interpreter_as_a_gpu(),
        counting({"torch": in_torch, "triton": in_triton}[kernels], in_triton.__all__) as calls,
    ):
        yield calls


def exact_problem(tokens, size=72, vocab=296, dtype=torch.bfloat16, spread=3.0, seed=0):
    """The values have so few bits that fp32 sums them exactly, so every logit rounds one way."""
    generator = torch.Generator().manual_seed(seed)
    hidden = (torch.randn(tokens, size, generator=generator) * 8).round() / 8
    weight = (torch.randn(vocab, size, generator=generator) * spread / size**0.5 * 64).round() / 64
    target = torch.randint(vocab, (tokens,), generator=generator)
    upstream = torch.randn(tokens, generator=generator)
    return [each.to(DEVICE) for each in (hidden.to(dtype), weight.to(dtype), target, upstream)]


def in_float64(hidden, weight, function, upstreams, rounded=True):
    """`function`'s results on the logits, and the gradients of the two matrices."""
    dtype = hidden.dtype if rounded else torch.float64
    hidden, weight = hidden.detach().double(), weight.detach().double()
    logits = (hidden @ weight.T).to(dtype).double().requires_grad_()
    results = function(logits)
    gradient = torch.autograd.grad(results, logits, [each.double() for each in upstreams])[0]
    # What rounding each term once could add up to: the measure for a sum that may cancel.
    of_hidden = SimpleNamespace(
        exact=gradient @ weight, terms=(gradient.square() @ weight.square()).sum(-1).sqrt()
    )
    of_weight = SimpleNamespace(
        exact=gradient.T @ hidden, terms=(gradient.square().T @ hidden.square()).sum(-1).sqrt()
    )
    return [each.detach() for each in results], of_hidden, of_weight


def assert_each_row_near(found, wanted, dtype, rows=slice(None), floor=0.0):
    """Row by row, since a norm would hide the rare tokens behind the labels."""
    exact, terms = wanted.exact[rows], wanted.terms[rows]
    allowed = torch.finfo(dtype).eps * (terms + exact.norm(dim=-1)) / 2 + floor
    errors = (found.double() - exact).norm(dim=-1)
    assert (errors <= allowed).all(), f"{(errors / allowed).nan_to_num(0, 1e9).max():.3g} too far"
