"""RMSNorm and LayerNorm over the last dimension.

    forward:  y = unit * gain + bias, where unit = (x - mean) / deviation   One read, one write.
    backward: dx = (g - mean(g) - unit * mean(g * unit)) / deviation + residual's gradient,
              where g = dy * gain. RMSNorm has no `mean` and no `mean(g)`.  Three reads, one write.

Backward finds the deviation again from the row that it holds, so forward stores nothing else.
"""

import functools
import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..launch import Launcher
from ..strides import contiguous
from .options import Norm

_SUMMED_AT_ONCE = 8192


@triton.jit
def _tile(
    matrix: tl.tensor, row: tl.tensor, column: tl.tensor, rows: tl.tensor, WIDTH: tl.constexpr
) -> tl.tensor:
    return tl.load(matrix + row * WIDTH + column, mask=(row < rows) & (column < WIDTH), other=0.0)


@triton.jit
def unit_of(
    x: tl.tensor, inside: tl.tensor, eps: tl.tensor, WIDTH: tl.constexpr, RMS: tl.constexpr
) -> tl.tuple:
    if not RMS:
        x = tl.where(inside, x - tl.sum(x, 1, keep_dims=True) / WIDTH, 0.0)
    inverse_deviation = tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / WIDTH + eps)
    return x * inverse_deviation, inverse_deviation


@triton.jit(do_not_specialize=["rows"])
def _norm_kernel(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    y: tl.tensor,
    rows: tl.tensor,
    eps: tl.tensor,
    WIDTH: tl.constexpr,
    RMS: tl.constexpr,
    ZERO_CENTERED: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    # Last rows first: the residual's addition has just left them in the L2 cache.
    tile = (tl.num_programs(0) - 1 - tl.program_id(0)).to(tl.int64)
    row, column = tile * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)[None, :]
    inside = (row < rows) & (column < WIDTH)
    values = _tile(x, row, column, rows, WIDTH).to(tl.float32)
    gain = tl.load(weight + column, mask=column < WIDTH, other=0.0).to(tl.float32)
    if ZERO_CENTERED:
        gain += 1.0
    unit, _ = unit_of(values, inside, eps, WIDTH, RMS)
    result = unit * gain
    if bias is not None:
        result += tl.load(bias + column, mask=column < WIDTH, other=0.0).to(tl.float32)
    tl.store(y + row * WIDTH + column, result, mask=inside)


@triton.jit(do_not_specialize=["rows"])
def _norm_backward_kernel(
    x: tl.tensor,
    weight: tl.tensor,
    dy: tl.tensor,
    residual_gradient: tl.tensor,
    dx: tl.tensor,
    weight_sums: tl.tensor,  # a row for each program: atomics would add in an order that varies
    bias_sums: tl.tensor,
    rows: tl.tensor,
    eps: tl.tensor,
    WIDTH: tl.constexpr,
    RMS: tl.constexpr,
    ZERO_CENTERED: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    program, column = tl.program_id(0).to(tl.int64), tl.arange(0, COLUMNS)[None, :]
    gain = tl.load(weight + column, mask=column < WIDTH, other=0.0).to(tl.float32)
    if ZERO_CENTERED:
        gain += 1.0
    weight_sum = tl.zeros([ROWS, COLUMNS], tl.float32)
    bias_sum = tl.zeros([ROWS, COLUMNS], tl.float32)
    first, step = program * ROWS, tl.num_programs(0) * ROWS
    row = first + tl.arange(0, ROWS)[:, None]
    next_values, next_upstream = (
        _tile(x, row, column, rows, WIDTH),
        _tile(dy, row, column, rows, WIDTH),
    )
    while first < rows:
        row = first + tl.arange(0, ROWS)[:, None]
        inside = (row < rows) & (column < WIDTH)
        values, upstream = next_values.to(tl.float32), next_upstream.to(tl.float32)
        # Asked for now, these arrive during the sums.
        if residual_gradient is not None:
            passing = _tile(residual_gradient, row, column, rows, WIDTH)
        next_values = _tile(x, row + step, column, rows, WIDTH)
        next_upstream = _tile(dy, row + step, column, rows, WIDTH)
        # A row past the end is zeros, and with an eps of 0 would put NaN in the weight's sum.
        unit, inverse_deviation = unit_of(
            values, inside, tl.where(row < rows, eps, 1.0), WIDTH, RMS
        )
        weight_sum += upstream * unit
        bias_sum += upstream
        scaled = upstream * gain
        result = scaled - unit * (tl.sum(scaled * unit, 1, keep_dims=True) / WIDTH)
        if not RMS:
            result -= tl.sum(scaled, 1, keep_dims=True) / WIDTH
        result *= inverse_deviation
        if residual_gradient is not None:
            result += passing.to(tl.float32)
        tl.store(dx + row * WIDTH + column, result, mask=inside)
        first += step
    own = program * WIDTH + column
    tl.store(weight_sums + own, tl.sum(weight_sum, 0, keep_dims=True), mask=column < WIDTH)
    if bias_sums is not None:
        tl.store(bias_sums + own, tl.sum(bias_sum, 0, keep_dims=True), mask=column < WIDTH)


@triton.jit(do_not_specialize=["rows"])
def _norm_weight_sum_kernel(
    sums: tl.tensor,
    total: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    column = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    row = tl.arange(0, ROWS)[:, None]
    inside = (row < rows) & (column[None, :] < width)
    tile = tl.load(sums + row * width + column[None, :], mask=inside, other=0.0)
    tl.store(total + column, tl.sum(tile, 0), mask=column < width)


_add_up = Launcher(_norm_weight_sum_kernel, num_warps=4)


@functools.cache
def _forward_plan(width: int) -> tuple[Launcher, int, int]:
    """The launcher, and a tile's rows and columns."""
    columns = triton.next_power_of_2(width)
    rows = max(2048 // columns, 1)
    return Launcher(_norm_kernel, num_warps=min(rows * columns // 512, 16)), rows, columns


@functools.cache
def _backward_plan(width: int, rms: bool, device: int) -> tuple[Launcher, int, int, int]:
    """The same, and how many programs the GPU's registers hold at once."""
    columns = triton.next_power_of_2(width)
    rows = max(2048 // columns, 1)
    warps = min(rows * columns // 512, 16)
    processors = 1 if device < 0 else torch.cuda.get_device_properties(device).multi_processor_count
    programs = processors * max((16 if rms or rows > 1 else 12) // warps, 1)
    return Launcher(_norm_backward_kernel, num_warps=warps), rows, columns, programs


def norm(x: Tensor, weight: Tensor, bias: Tensor | None, options: Norm) -> Tensor:
    x, width = x.contiguous(), x.size(-1)
    y, rows = torch.empty_like(x), x.numel() // width
    launch, tile_rows, columns = _forward_plan(width)
    scalars = rows, options.eps, width, options.rms, options.zero_centered, tile_rows, columns
    launch(math.ceil(rows / tile_rows), (x, weight.contiguous(), contiguous(bias), y), scalars)
    return y


def norm_backward(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    dy: Tensor,
    residual_gradient: Tensor | None,
    options: Norm,
) -> tuple[Tensor, Tensor, Tensor | None]:
    """The gradients of x, the weight and the bias."""
    x, width = x.contiguous(), x.size(-1)
    dx, rows = torch.empty_like(x), x.numel() // width
    launch, tile_rows, columns, most = _backward_plan(width, options.rms, x.get_device())
    tiles = max(math.ceil(rows / tile_rows), 1)
    programs = math.ceil(tiles / math.ceil(tiles / most))  # the fewest that need no more rounds
    weight_sums = x.new_empty((programs, width), dtype=torch.float32)
    bias_sums = None if bias is None else torch.empty_like(weight_sums)
    inputs = x, weight.contiguous(), dy.contiguous(), contiguous(residual_gradient)
    scalars = rows, options.eps, width, options.rms, options.zero_centered, tile_rows, columns
    launch(programs, (*inputs, dx, weight_sums, bias_sums), scalars)
    bias_gradient = None if bias is None or bias_sums is None else _total(bias_sums, bias, most)
    return dx, _total(weight_sums, weight, most), bias_gradient


def _total(sums: Tensor, like: Tensor, most_rows: int) -> Tensor:
    (rows, width), total = sums.shape, like.new_empty(like.shape)
    tile_rows = 1 << (most_rows - 1).bit_length()
    columns = _SUMMED_AT_ONCE // tile_rows
    _add_up(math.ceil(width / columns), (sums, total), (rows, width, tile_rows, columns))
    return total
