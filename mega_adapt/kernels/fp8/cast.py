"""Casts a matrix to fp8 by rows and by columns, from one read of what it is made of.

By block that is one pass. A tensor's scale needs a pass before it, which only reads. Weights always
get that pass: it takes a fingerprint of each block, and the cast runs only if one has changed.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..launch import Launcher
from ..moe.table import located
from ..strides import contiguous
from . import options
from .options import Casts, Scaling, Source, bands_of, blocks, empty_casts
from .rounding import rounded_to, scale_for, words_of
from .sources import activated, largest_of, norm_statistics, normed, prefetch, raise_to

_BLOCK = tl.constexpr(options.BLOCK)


@triton.jit
def _fingerprint(values: tl.tensor) -> tl.tensor:
    """No two values mix to the same bits in one place, so a change of one always shows."""
    place = tl.arange(0, _BLOCK)[:, None] * _BLOCK + tl.arange(0, _BLOCK)[None, :]
    bits = values.to(tl.uint32, bitcast=True) ^ (place * 0x1F3D5).to(tl.uint32)
    bits = (bits ^ (bits >> 16)) * 0x7FEB352D
    bits = (bits ^ (bits >> 15)) * 0x2C1B3C6D
    return tl.sum((bits ^ (bits >> 16)).to(tl.int64))


@triton.jit
def _in_runs(HEIGHT: tl.constexpr, RUN: tl.constexpr) -> tl.tensor:
    """A tile's rows. Triton deals them out in turn, and each thread then transposes neighbours."""
    dealt = tl.arange(0, HEIGHT)
    return dealt % (HEIGHT // RUN) * RUN + dealt // (HEIGHT // RUN)


@triton.jit
def _as_written(values: tl.tensor, upstream: tl.tensor) -> tl.tensor:
    """A recomputed MLP writes the activation's gradient, and must get the same cast of it."""
    return values if upstream is None else rounded_to(values, upstream.dtype.element_ty)


@triton.jit
def _store(
    values: tl.tensor,
    amax: tl.tensor,  # None, for that of each block
    operand: tl.tuple,  # its values and scales, their two strides, and its rows that have a scale
    top: tl.tensor,
    left: tl.tensor,
    AXIS: tl.constexpr,  # of `values`, along which a row of the operand runs
    IS_WEIGHT: tl.constexpr,
    LARGEST: tl.constexpr,
    POWER_OF_TWO: tl.constexpr,
    RUN: tl.constexpr,
) -> None:
    cast, scales, stride, scale_stride, length = operand
    HEIGHT: tl.constexpr = values.shape[0]
    WIDTH: tl.constexpr = values.shape[1]
    if amax is None:
        scale, inverse = scale_for(tl.max(tl.abs(values), AXIS), LARGEST, POWER_OF_TWO)
        values *= tl.expand_dims(scale, AXIS)
    else:
        scale, inverse = scale_for(amax, LARGEST, POWER_OF_TWO)
        values *= scale
    if AXIS == 0:
        values = values.reshape(RUN, HEIGHT // RUN, WIDTH).permute(2, 1, 0).reshape(WIDTH, HEIGHT)
    row = _in_runs(HEIGHT, RUN) if AXIS == 1 else tl.arange(0, WIDTH)
    words = words_of(values, cast.dtype.element_ty)
    corner = (cast + top.to(tl.int64) * stride + left).to(tl.pointer_type(tl.uint32))
    at = corner + row[:, None].to(tl.int64) * (stride // 4) + tl.arange(0, words.shape[1])[None, :]
    if AXIS == 1:  # as each thread holds them
        at = tl.multiple_of(tl.max_contiguous(at, [1, 2]), [8, 8])
    else:
        at = tl.multiple_of(at, [16, 16])
    tl.store(at, words)
    if IS_WEIGHT:
        tl.store(scales + top // _BLOCK * scale_stride + left // _BLOCK, inverse)
    else:
        tl.store(scales + left // _BLOCK * scale_stride + top + row, inverse, top + row < length)


@triton.jit(do_not_specialize=["rows", "bands", "is_new"])
def _fp8_cast_kernel(
    x: tl.tensor,
    gain: tl.tensor,
    bias: tl.tensor,
    upstream: tl.tensor,
    statistics: tl.tensor,
    tiles: tl.tensor,
    slot_of_row: tl.tensor,
    distances: tl.tensor,  # of weights
    fingerprints: tl.tensor,
    found: tl.tensor,  # by the first pass: whether the weights have changed, and each group's amax
    rowwise: tl.tensor,  # with neither, this is the first pass
    row_scales: tl.tensor,
    columnwise: tl.tensor,
    column_scales: tl.tensor,
    rows: tl.tensor,
    bands: tl.tensor,
    is_new: tl.tensor,
    WIDTH: tl.constexpr,
    TOPK: tl.constexpr,
    MULTIPLE: tl.constexpr,
    ZERO_CENTERED: tl.constexpr,
    FUNCTION: tl.constexpr,
    GATED: tl.constexpr,
    PARTS: tl.constexpr,  # side by side, with a tile in each for every program
    LARGEST: tl.constexpr,
    BY_BLOCK: tl.constexpr,
    POWER_OF_TWO: tl.constexpr,
    AHEAD: tl.constexpr,
    RUN: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    IS_FIRST: tl.constexpr = rowwise is None and columnwise is None
    IS_WEIGHT: tl.constexpr = distances is not None
    ACROSS: tl.constexpr = (WIDTH + _BLOCK - 1) // _BLOCK
    TILES_ACROSS: tl.constexpr = ACROSS * _BLOCK // PARTS // BLOCK_N
    # The second pass begins where the first has ended, in the cache.
    tile = tl.program_id(0) if IS_FIRST else tl.num_programs(0) - 1 - tl.program_id(0)
    top, left = tile // TILES_ACROSS * BLOCK_M, tile % TILES_ACROSS * BLOCK_N
    if slot_of_row is not None:  # by columns, so that each expert finds the tokens in the cache
        down = tl.num_programs(0) // TILES_ACROSS
        top, left = tile % down * BLOCK_M, tile // down * BLOCK_N
    group, first, end = 0, top, rows
    if tiles is not None:
        cell = tiles + 3 * (top // _BLOCK)
        group, first, end = tl.load(cell), tl.load(cell + 1) + top % _BLOCK, tl.load(cell + 2)
        if end == 0:
            return
    if IS_WEIGHT:
        if not IS_FIRST:  # noqa: SIM102, since Triton would load in either pass
            if (tl.load(found) | is_new) == 0:
                return
        padded = (rows + _BLOCK - 1) // _BLOCK * _BLOCK
        group, first = top // padded, top % padded
        x += tl.multiple_of(tl.load(distances + group), MULTIPLE)

    line, column = first + _in_runs(BLOCK_M, RUN), left + tl.arange(0, BLOCK_N)[None, :]
    exists = (line < end)[:, None]
    inside = exists & (column < WIDTH)
    if slot_of_row is not None:
        line = tl.load(slot_of_row + line, mask=line < end, other=0) // TOPK
    row = line[:, None].to(tl.int64)
    if FUNCTION is not None:
        parts = activated(x, bias, upstream, row, column, inside, WIDTH // PARTS, FUNCTION, GATED)
    else:
        parts = (tl.load(x + row * WIDTH + column, mask=inside, other=0.0).to(tl.float32),)
    if AHEAD:
        later = tl.maximum(tile - AHEAD, 0)
        down, along = later // TILES_ACROSS * _BLOCK, later % TILES_ACROSS * _BLOCK
        prefetch(x, upstream, down, along, rows, WIDTH // 2)
    if statistics is not None:
        mean = tl.load(statistics + 2 * row, mask=exists, other=0.0)
        inverse = tl.load(statistics + 2 * row + 1, mask=exists, other=0.0)
        parts = (normed(parts[0], mean, inverse, gain, bias, column, WIDTH, ZERO_CENTERED),)
    if bias is not None and upstream is None:
        parts = (tl.where(inside, parts[0], 0.0),)

    if IS_FIRST:
        if not BY_BLOCK:
            sizes = tl.maximum(tl.abs(parts[0]), tl.abs(parts[PARTS - 1]))
            raise_to(found + 1 + group, _as_written(largest_of(sizes, None), upstream))
        if IS_WEIGHT:
            fingerprint = _fingerprint(parts[0])
            if tl.atomic_xchg(fingerprints + tile, fingerprint, sem="relaxed") != fingerprint:
                tl.store(found, 1)
    else:
        amax = None
        if not BY_BLOCK:
            amax = tl.load(found + 1 + group).to(tl.float32, bitcast=True)
        elif IS_WEIGHT:
            amax = largest_of(parts[0], None)
        height = tl.multiple_of(bands * _BLOCK, _BLOCK)
        for i in tl.static_range(PARTS):
            at, values = left + i * (WIDTH // PARTS), _as_written(parts[i], upstream)
            if rowwise is not None:
                stride = (ACROSS + 3) // 4 * 4 if IS_WEIGHT else height
                by_row = rowwise, row_scales, ACROSS * _BLOCK, stride, height
                _store(values, amax, by_row, top, at, 1, IS_WEIGHT, LARGEST, POWER_OF_TWO, RUN)
            if columnwise is not None:
                stride = (bands + 3) // 4 * 4 if IS_WEIGHT else WIDTH
                by_column = columnwise, column_scales, height, stride, WIDTH
                _store(values, amax, by_column, at, top, 0, IS_WEIGHT, LARGEST, POWER_OF_TWO, RUN)


class _Tiling(NamedTuple):
    launch: Launcher
    ahead: int  # of the tile that is prefetched: about as many as run at once
    run: int  # the rows of one thread, which reads 8 columns
    rows: int
    columns: int


def _tiling(rows: int, columns: int, warps: int, ahead: int = 0, **more: int) -> _Tiling:
    run = rows * columns // (32 * warps * 8)
    return _Tiling(Launcher(_fp8_cast_kernel, num_warps=warps, **more), ahead, run, rows, columns)


# `_ROWS` has more threads than columns, or Triton would lay it out for a norm's gain.
_ROWS, _WEIGHTS = _tiling(64, 128, 8), _tiling(128, 128, 8)
# Without an activation, with one, and for a gated one's gradient. Blocks both ways need a square.
_BY_TENSOR = _tiling(128, 64, 4), _tiling(128, 64, 4), _tiling(64, 64, 4)
_BY_BLOCK = _tiling(128, 128, 4), _tiling(128, 128, 8, maxnreg=80), _tiling(128, 128, 8, 112)


class _Sizes(NamedTuple):
    """The kernel's parameters from `rows` to `PARTS`."""

    rows: int
    bands: int
    is_new: int
    width: int
    topk: int = 1
    multiple: int = 1
    zero_centered: bool = False
    function: str | None = None
    gated: bool = False
    parts: int = 1


def cast(
    source: Source, scaling: Scaling, rowwise: bool, columnwise: bool, measures: Any = None
) -> Casts:
    """The gradient through a gated activation must have halves of whole blocks."""
    x, norm, activation, sorting = (
        source.x.contiguous(),
        source.norm,
        source.activation,
        source.sorting,
    )
    gain, bias, upstream = map(contiguous, (source.gain, source.bias, source.upstream))
    sizes = _Sizes(len(x), bands_of(source), 0, source.width)
    groups = len(sorting.counts) if sorting else 1
    if measures:
        found, statistics = measures
    else:
        found = None if scaling.by_block else x.new_zeros(1 + groups, dtype=torch.int32)
        statistics = norm and norm_statistics(x, gain, bias, norm, found)
    if norm:
        sizes = sizes._replace(zero_centered=norm.zero_centered)
    elif activation:
        parts = 2 if activation.gated and upstream is not None else 1
        sizes = sizes._replace(function=activation.function, gated=activation.gated, parts=parts)
    slots = None
    if sorting and source.gathers:
        slots, sizes = sorting.slot_of_row, sizes._replace(topk=sorting.k)
    tensors = (
        x,
        gain,
        bias,
        upstream,
        statistics,
        sorting and sorting.tiles,
        slots,
        None,
        None,
        found,
    )
    if not (scaling.by_block or norm or measures):
        _launch(_ROWS, tensors, Casts(None, None), sizes, scaling)
    casts = empty_casts(x, sizes.bands, sizes.width, scaling.dtype, (rowwise, columnwise), False)
    both_ways = (_BY_BLOCK if scaling.by_block else _BY_TENSOR)[sizes.parts if activation else 0]
    _launch(both_ways if columnwise else _ROWS, tensors, casts, sizes, scaling)
    return casts._replace(measures=(found, statistics))


def cast_weights(weights: Sequence[Tensor], scaling: Scaling, earlier: Casts | None) -> Casts:
    """One below the other. `earlier` is of this shape and scaling, and is brought up to date."""
    lowest, table = located(weights := [each.contiguous() for each in weights])
    (rows, width), bands = lowest.shape, len(weights) * blocks(len(lowest))
    if (casts := earlier) is None:
        casts = empty_casts(lowest, bands, width, scaling.dtype, (True, True), True)
        casts = casts._replace(measures=lowest.new_empty(bands * blocks(width), dtype=torch.int64))
    found = lowest.new_zeros(1 + len(weights), dtype=torch.int32)
    tensors = lowest, *[None] * 6, table.distances, casts.measures, found
    sizes = _Sizes(rows, bands, int(earlier is None), width, multiple=table.multiple)
    _launch(_WEIGHTS, tensors, Casts(None, None), sizes, scaling)
    _launch(_WEIGHTS, tensors, casts, sizes, scaling)
    return casts


def _launch(tiling: _Tiling, tensors: Any, casts: Casts, sizes: _Sizes, scaling: Scaling) -> None:
    outputs = (tensor for each in casts[:2] for tensor in (each or (None, None))[:2])
    across = blocks(sizes.width) * options.BLOCK // (sizes.parts * tiling.columns)
    tiling = tiling if sizes.rows else tiling._replace(ahead=0)  # x has no address
    constants = torch.finfo(scaling.dtype).max, *scaling[1:], *tiling[1:]
    grid = sizes.bands * options.BLOCK // tiling.rows * across
    tiling.launch(grid, (*tensors, *outputs), (*sizes, *constants))
