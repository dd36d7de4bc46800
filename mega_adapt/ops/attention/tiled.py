"""Our own kernel, for the masks that cuDNN cannot skip tiles under. It is tuned for Hopper."""

from typing import Any

import torch
from torch import Tensor

from ...kernels.hardware import is_hopper
from .._device import HAS_TRITON, kernels_for
from .._library import step
from .masks import Mask

_LONGEST = 64 * 65535  # the grid's second side counts blocks of 64 tokens or more


def serves(query: Tensor, key: Tensor, value: Tensor, mask: Mask, scale: float) -> bool:
    return (
        is_tuned_for(query)
        and 0 < mask.queries == mask.keys <= _LONGEST
        and (mask.hidden is None or mask.hidden.size(1) == 1)
        and scale > 0
        and query.dtype == key.dtype == value.dtype
        and value.size(3) == query.size(3)
        and all(t.stride(3) == 1 and t.stride(0) < 2**23 for t in (query, key, value))
    )


def is_tuned_for(query: Tensor) -> bool:
    fits = query.dtype.itemsize == 2 and query.size(3) in (64, 128)
    return fits and query.is_cuda and _runs_on(query.get_device())


@torch.compiler.assume_constant_result
def _runs_on(device: int) -> bool:
    return HAS_TRITON and is_hopper(device)


def attention(query: Tensor, key: Tensor, value: Tensor, mask: Mask, scale: float) -> Tensor:
    """A query from which `mask.hidden` hides every key must be zero."""
    if mask.hidden is None:
        return _Attention.apply(query, key, value, mask.derived(_spans), None, scale)
    return _Attention.apply(query, key, value, *mask.derived(_measured), scale)


def _spans(mask: Mask) -> Tensor:
    """Each query's range of keys, and each key's range of queries."""
    length = mask.keys
    places = torch.arange(length, dtype=torch.int32, device=mask.device)
    start, end = places.new_zeros(()), places.new_full((), length)
    if mask.documents is not None:
        piece = torch.bucketize(places, mask.documents.bounds, right=True)
        start, end = mask.documents.bounds[piece - 1], mask.documents.bounds[piece]
    left, right = (length if side is None else side for side in mask.window)
    sides = []
    for before, after in (left, right), (right, left):
        last = torch.minimum(places + (after + 1), end)
        sides += [torch.maximum(places - before, start), last, last]
    return torch.stack(sides).view(1, 2, 3, length)


def _measured(mask: Mask) -> tuple[Tensor, Tensor]:
    hidden, _ = mask.derived(Mask.without_blind_queries)
    hidden = hidden[:, 0].expand(-1, mask.queries, mask.keys)
    return _spans_of(hidden), hidden


@step("attention_spans", fake=lambda m: m.new_empty((len(m), 2, 3, m.size(1)), dtype=torch.int32))
def _spans_of(hidden: Tensor) -> Tensor:
    return kernels_for("attention", hidden).spans_of(hidden)


def _forward_results(query: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    length, batch, heads, _ = query.shape  # type: ignore[assignment]
    return query.new_empty(query.shape), query.new_empty(batch, heads, length, dtype=torch.float32)


@step("attention", fake=_forward_results)
def _forward(
    query: Tensor, key: Tensor, value: Tensor, spans: Tensor, hidden: Tensor | None, scale: float
) -> tuple[Tensor, Tensor]:
    return kernels_for("attention", query).forward(query, key, value, spans, hidden, scale)


@step("attention_backward", fake=lambda *given: tuple(t.new_empty(t.shape) for t in given[:3]))
def _backward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    spans: Tensor,
    hidden: Tensor | None,
    output: Tensor,
    lse: Tensor,
    upstream: Tensor,
    scale: float,
) -> tuple[Tensor, Tensor, Tensor]:
    given = query, key, value, spans, hidden, output, lse, upstream, scale
    return kernels_for("attention", query).backward(*given)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        spans: Tensor,
        hidden: Any,
        scale: float,
    ) -> Tensor:
        output, lse = _forward(query, key, value, spans, hidden, float(scale))
        ctx.save_for_backward(query, key, value, spans, hidden, output, lse)
        ctx.scale = float(scale)
        return output

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, spans, hidden, output, lse = ctx.saved_tensors
        gradients = _backward(query, key, value, spans, hidden, output, lse, upstream, ctx.scale)
        return *gradients, None, None, None
