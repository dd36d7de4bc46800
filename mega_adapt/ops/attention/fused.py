"""Picks the fastest kernel that serves a call.

cuDNN is the fastest on Hopper, and `scaled_dot_product_attention` prefers it there, but it skips
tiles only under a causal mask. Our kernel skips them under any, and torch's flash attention under
windows and in packed rows. A mask in memory, added to every score, serves everything else.
"""

import contextlib
import dataclasses
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from ...kernels.internals import attention_backend
from . import flash, tiled
from .masks import CAUSAL, Mask
from .second_order import Kernel, twice_differentiable

# cuDNN spends 0.1 s or more on each new shape. Lengths that are no multiple of this, as in decoding
# and in batches padded to their longest row, seldom come again.
_ROUND_LENGTH = 64
_WITHOUT_CUDNN = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Mask,
    scale: float,
    dropout: float = 0.0,
    bias: Tensor | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """`sinks`, a logit for each head that joins the softmax, needs a call that flash serves."""
    batch, heads = query.size(1), query.size(2)
    if batch > 1 and batch * heads > flash.WIDEST_GRID:
        return _a_few_rows_at_a_time(query, key, value, mask, scale, dropout, bias, sinks)
    odd_length = query.is_cuda and bool(mask.queries % _ROUND_LENGTH or mask.keys % _ROUND_LENGTH)
    plain = bias is None and sinks is None
    implicit = plain and mask.is_implicit()

    def by_torch(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, _: None) -> Tensor:
        with sdpa_kernel(_WITHOUT_CUDNN) if odd_length else contextlib.nullcontext():
            if implicit:
                return _sdpa(q, k, v, None, mask.window == CAUSAL, scale, dropout)
            hiding, sees = mask.derived(Mask.as_bias)
            if bias is not None:
                hiding = hiding + bias.to(hiding.dtype) * sees.permute(1, 2, 0, 3)
            return _sdpa(q, k, v, hiding, False, scale, dropout)

    def by_tiles(q: Tensor, k: Tensor, v: Tensor, *_: None) -> Tensor:
        return tiled.attention(q, k, v, mask, scale)

    def by_flash(q: Tensor, k: Tensor, v: Tensor, _: None, sinks: Tensor | None) -> Tensor:
        return flash.attention(q, k, v, mask, scale, dropout, sinks)

    kernel: Kernel = by_torch
    if implicit and not odd_length:
        pass
    elif plain and not dropout and tiled.serves(query, key, value, mask, scale):
        kernel = by_tiles
        if mask.hidden is not None:
            query = query * mask.derived(Mask.without_blind_queries)[1]
    elif bias is None and flash.can_express(mask) and flash.takes(query, key, value, dropout):
        kernel = by_flash
    elif not implicit:
        assert sinks is None
        query = query * mask.derived(Mask.as_bias)[1]
    return twice_differentiable(kernel, (query, key, value, bias, sinks), mask, scale, dropout)


def _a_few_rows_at_a_time(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Mask,
    scale: float,
    dropout: float,
    bias: Tensor | None,
    sinks: Tensor | None,
) -> Tensor:
    """Kernels lay the rows, the heads or both along a side of the grid that CUDA keeps short."""
    rows, outputs = max(flash.WIDEST_GRID // query.size(2), 1), []
    parts = zip(query.split(rows, 1), key.split(rows, 1), value.split(rows, 1), strict=True)
    for index, (q, k, v) in enumerate(parts):
        some = slice(index * rows, (index + 1) * rows)
        own = mask
        if mask.hidden is not None and len(mask.hidden) > 1:
            own = dataclasses.replace(mask, hidden=mask.hidden[some])
        added = bias[some] if bias is not None and bias.dim() == 4 and len(bias) > 1 else bias
        outputs.append(attention(q, k, v, own, scale, dropout, added, sinks))
    return torch.cat(outputs, 1)


def _sdpa(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None,
    causal: bool,
    scale: float,
    dropout: float,
) -> Tensor:
    if query.is_cpu and query.itemsize == 2:  # or backward would read a rounded output
        wide: list[Any] = [
            each if each is None else each.float() for each in (query, key, value, bias)
        ]
        return _sdpa(wide[0], wide[1], wide[2], wide[3], causal, scale, dropout).to(query.dtype)
    # Views. cuDNN lays its output and the gradients out as the inputs are, so nothing is copied.
    q, k, v = query.permute(1, 2, 0, 3), key.permute(1, 2, 0, 3), value.permute(1, 2, 0, 3)
    group = query.size(2) // key.size(2)
    if group > 1 and _would_store_scores(q, k, v, bias, causal, dropout):
        k, v, group = k.repeat_interleave(group, 1), v.repeat_interleave(group, 1), 1
    output = scaled_dot_product_attention(
        q, k, v, bias, dropout, causal, scale=scale, enable_gqa=group > 1
    )
    return output.permute(2, 0, 1, 3)


def _would_store_scores(
    q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, causal: bool, dropout: float
) -> bool:
    """The kernel for fp32, and for masks before Hopper, takes no grouped queries."""
    if torch.compiler.is_compiling():
        return bias is not None or q.dtype == torch.float32
    choice = attention_backend(q, k, v, bias, dropout, causal, enable_gqa=True)
    return choice == SDPBackend.MATH.value
