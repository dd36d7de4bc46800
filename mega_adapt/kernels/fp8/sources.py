"""Makes a tile of the matrix that a `Source` describes, in fp32."""

import functools
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..activation.in_triton import value_and_slope
from ..launch import Launcher
from ..norm.options import Norm
from .options import BLOCK
from .rounding import IS_COMPILED

_BLOCK, _PREFETCH = tl.constexpr(BLOCK), tl.constexpr("prefetch.global.L2 [$1];")
_SIGMOID = tl.constexpr(
    "ex2.approx.ftz.f32 $0, $1; add.f32 $0, $0, 1.0; rcp.approx.ftz.f32 $0, $0;"
)


@triton.jit
def _load(at: tl.tensor, inside: tl.tensor) -> tl.tensor:
    return tl.load(at, mask=inside, other=0.0).to(tl.float32)


@triton.jit
def normed(
    x: tl.tensor,
    mean: tl.tensor,
    inverse_deviation: tl.tensor,
    gain: tl.tensor,
    bias: tl.tensor,
    column: tl.tensor,
    WIDTH: tl.constexpr,
    ZERO_CENTERED: tl.constexpr,
) -> tl.tensor:
    factor = _load(gain + column, column < WIDTH)
    if ZERO_CENTERED:
        factor += 1.0
    y = (x - mean) * inverse_deviation * factor
    if bias is not None:
        y += _load(bias + column, column < WIDTH)
    return y


@triton.jit
def activated(
    x: tl.tensor,
    bias: tl.tensor,
    upstream: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    inside: tl.tensor,
    HALF: tl.constexpr,  # the result's width
    FUNCTION: tl.constexpr,
    GATED: tl.constexpr,
) -> tl.tuple:
    """Or with `upstream`, the gradient of x. If gated, that has a tile in each half."""
    at = x + row * (2 * HALF if GATED else HALF) + column
    a = _load(at, inside)
    b = _load(at + HALF, inside) if GATED else 1.0
    if bias is not None:
        a += _load(bias + column, column < HALF)
        if GATED:
            b += _load(bias + HALF + column, column < HALF)
    if FUNCTION == "silu" and IS_COMPILED:
        # These kernels are bound by arithmetic, and `tl.sigmoid` spends most of it on subnormals.
        power = [a * -1.4426950408889634]
        share = tl.inline_asm_elementwise(_SIGMOID, "=f,f", power, tl.float32, True, 1)
        value, slope = a * share, share + a * (share * (1.0 - share))
    else:
        value, slope = value_and_slope(a, FUNCTION)
    if upstream is None:
        tiles = (value * b,)
    else:
        dy = _load(upstream + row * HALF + column, inside)
        tiles = (dy * slope * b, dy * value) if GATED else (dy * slope,)  # type: ignore[assignment]
    return tiles


@triton.jit
def prefetch(
    x: tl.tensor,
    upstream: tl.tensor,
    top: tl.tensor,
    left: tl.tensor,
    rows: tl.tensor,
    HALF: tl.constexpr,
) -> None:
    """A later square of a gated activation's gradient, which has no registers to load into yet."""
    if IS_COMPILED:
        row = tl.minimum(top + tl.arange(0, _BLOCK), rows - 1)[:, None].to(tl.int64)
        column = left + tl.arange(0, 4)[None, :] * (_BLOCK // 4)
        gates = x + row * 2 * HALF + column
        places = gates, gates + HALF, upstream + row * HALF + column
        for i in tl.static_range(3):
            tl.inline_asm_elementwise(_PREFETCH, "=r,l", [places[i]], tl.int32, False, 1)


@triton.jit
def largest_of(values: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    """A NaN has no say in a scale, since `max` prefers any number to it."""
    return tl.maximum(tl.max(tl.abs(values), AXIS), 0.0, tl.PropagateNan.NONE)


@triton.jit
def raise_to(amax: tl.tensor, value: tl.tensor) -> None:
    """As integers, which are in the same order and have an atomic maximum."""
    tl.atomic_max(amax, value.to(tl.int32, bitcast=True), sem="relaxed")


@triton.jit(do_not_specialize=["rows"])
def _fp8_norm_statistics_kernel(
    x: tl.tensor,
    gain: tl.tensor,
    bias: tl.tensor,
    statistics: tl.tensor,
    found: tl.tensor,
    rows: tl.tensor,
    eps: tl.tensor,
    WIDTH: tl.constexpr,
    RMS: tl.constexpr,
    ZERO_CENTERED: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, COLUMNS)[None, :]
    inside = (row < rows) & (column < WIDTH)
    values = _load(x + row * WIDTH + column, inside)
    mean = tl.zeros((ROWS, 1), tl.float32) if RMS else tl.sum(values, 1, keep_dims=True) / WIDTH
    centered = tl.where(inside, values - mean, 0.0)
    inverse_deviation = tl.rsqrt(tl.sum(centered * centered, 1, keep_dims=True) / WIDTH + eps)
    tl.store(statistics + 2 * row, mean, mask=row < rows)
    tl.store(statistics + 2 * row + 1, inverse_deviation, mask=row < rows)
    if found is not None:
        y = normed(values, mean, inverse_deviation, gain, bias, column, WIDTH, ZERO_CENTERED)
        raise_to(found + 1, largest_of(tl.where(inside, y, 0.0), None))


@functools.cache
def _plan(width: int) -> tuple[Launcher, int, int]:
    columns = triton.next_power_of_2(width)
    rows = max(8192 // columns, 1)
    return Launcher(_fp8_norm_statistics_kernel, num_warps=rows * columns // 2048), rows, columns


def norm_statistics(x: Tensor, gain: Any, bias: Any, norm: Norm, found: Tensor | None) -> Tensor:
    """Each row's mean and inverse deviation. It raises `found[1]` to the largest result."""
    (rows, width), statistics = x.shape, x.new_empty(len(x), 2, dtype=torch.float32)
    launch, tile_rows, columns = _plan(width)
    scalars = rows, norm.eps, width, norm.rms, norm.zero_centered, tile_rows, columns
    launch(max(-(-rows // tile_rows), 1), (x, gain, bias, statistics, found), scalars)
    return statistics
