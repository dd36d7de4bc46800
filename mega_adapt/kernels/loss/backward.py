"""The losses, backward: one read of the logits and one write of their gradient.

    gradient = upstream * dx/dlogit * (p * (1 + 2 * z_loss * logsumexp)
                                       - (1 - smoothing) * onehot(label) - smoothing / vocab_size)
               - entropy_upstream * dx/dlogit * p * (x - peak + moment / total)
    where p = exp(x - peak) / total

The upstream gradients are applied in fp32, before the one rounding to the logits' type.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from ..launch import Launcher
from .forward import FAR, MOMENT, NORMALIZER, PEAK, TOTAL
from .logits import EXACT, addressed_by_row, exp, is_ignored, row_offset, transformed
from .options import Options

_BLOCK = 2048


@triton.jit
def gradient_of(
    values: tl.tensor,
    row: tl.tensor,
    columns: tl.tensor,
    target: tl.tensor,
    normalizer: tl.tensor,
    upstream: tl.tensor,
    entropy_upstream: tl.tensor,
    vocab_size: tl.tensor,
    shard_start: tl.tensor,
    ignore_index: tl.tensor,
    smoothing: tl.tensor,
    scale: tl.tensor,
    softcap: tl.tensor,
    z_loss: tl.tensor,
) -> tl.tensor:
    x = transformed(values, scale, softcap)
    label = tl.load(target + row)
    peak = tl.load(normalizer + row * NORMALIZER + PEAK)
    total = tl.load(normalizer + row * NORMALIZER + TOTAL)
    weight = 1.0 / total
    if z_loss is not None:
        weight *= 1.0 + 2.0 * z_loss * (peak + tl.log(total))
    terms = exp(x - peak)
    gradient = terms * weight
    hit = columns == (label - shard_start).to(tl.int32)
    if smoothing is None:
        gradient = tl.where(hit, gradient - 1.0, gradient)
    else:
        gradient = tl.where(hit, gradient - (1.0 - smoothing), gradient) - smoothing / vocab_size
    factor = 1.0
    if upstream is not None:
        factor = tl.load(upstream + row)
    if scale is not None:
        factor *= scale
    gradient *= factor
    if entropy_upstream is not None:
        factor = tl.load(entropy_upstream + row) / total
        if scale is not None:
            factor *= scale
        mean_distance = tl.load(normalizer + row * NORMALIZER + MOMENT) / total
        gradient -= terms * (tl.maximum(x - peak, -FAR) + mean_distance) * factor
    if softcap is not None:
        gradient *= (softcap - x) * (softcap + x) * (1.0 / (softcap * softcap))

    # A select, not a product: padding and ignored rows may hold NaN.
    live_width = tl.where(is_ignored(label, ignore_index), 0, vocab_size - shard_start)
    return tl.where(columns < live_width, gradient, 0.0)


@triton.jit(
    do_not_specialize=["inner", "shard_start"],
    do_not_specialize_on_alignment=["target", "temperature", "upstream", "entropy_upstream"],
)
def _gradient_kernel(
    logits: tl.tensor,
    target: tl.tensor,
    temperature: tl.tensor,
    normalizer: tl.tensor,
    upstream: tl.tensor,
    entropy_upstream: tl.tensor,
    out: tl.tensor,  # None writes over the logits
    inner: tl.tensor,
    stride: tl.tensor,
    inner_stride: tl.tensor,
    width: tl.tensor,
    vocab_size: tl.tensor,
    shard_start: tl.tensor,
    ignore_index: tl.tensor,
    smoothing: tl.tensor,
    scale: tl.tensor,
    softcap: tl.tensor,
    z_loss: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    # Last row first: forward has just left the last rows in the L2 cache.
    program = tl.num_programs(0) - 1 - tl.program_id(0)
    blocks = (width + BLOCK - 1) // BLOCK
    row = (program // blocks).to(tl.int64)
    columns = (program % blocks) * BLOCK + tl.arange(0, BLOCK)
    logits += row_offset(row, inner, stride, inner_stride)
    values = tl.load(logits + columns, mask=columns < width, other=0.0)
    if temperature is not None:  # as in forward
        divisor = tl.load(temperature + row)
        scale = scale / divisor
        if softcap is not None:
            softcap = softcap / divisor
    gradient = gradient_of(
        values, row, columns, target, normalizer, upstream, entropy_upstream,
        vocab_size, shard_start, ignore_index, smoothing, scale, softcap, z_loss,
    )  # fmt: skip
    if out is None:
        tl.store(logits + columns, gradient, mask=columns < width)
    else:
        tl.store(out + row * width + columns, gradient, mask=columns < width)


_launcher = Launcher(_gradient_kernel, num_warps=4, **EXACT)


def gradient(
    logits: Tensor, per_token: tuple[Any, ...], options: Options, overwrite: bool
) -> Tensor:
    """`per_token` is the kernel's next five tensors. With `overwrite`, the logits may be reused."""
    source, rows = addressed_by_row(logits)
    out = None if overwrite or source is not logits else source.new_empty(source.shape)
    programs = per_token[0].numel() * -(-rows[-1] // _BLOCK)
    _launcher(programs, (source, *per_token, out), (*rows, *options.terms, _BLOCK))
    return source if out is None else out
