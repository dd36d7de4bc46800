"""The experts' GEMMs on casts, in which each expert's rows begin a block.

The tensor cores sum one block at a time, and each sum is scaled and added in fp32. A program does
that for two halves of its tile in turn, so that the registers hold the sums of two programs, and
one scales while the other multiplies.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from ..hardware import is_hopper
from ..internals import triton_is_known
from ..launch import Launcher
from ..moe.options import Matrices, Sorting
from ..moe.table import located
from . import options
from .options import Operand, blocks

_BLOCK, _HALF = tl.constexpr(options.BLOCK), tl.constexpr(options.BLOCK // 2)


@triton.jit
def _block(
    matrix: tl.tuple, row: tl.tensor, k: tl.tensor, ROWS: tl.constexpr, TMA: tl.constexpr
) -> tl.tensor:
    """Of a matrix, its rows' length, and the block that k counts from."""
    values, length, first = matrix
    if TMA:
        block = values.load([row, (first + k) * _BLOCK])
    else:
        starts = (row + tl.arange(0, ROWS)[:, None]).to(tl.int64) * length
        block = tl.load(values + starts + (first + k) * _BLOCK + tl.arange(0, _BLOCK)[None, :])
    return block


@triton.jit
def _scaled(product: tl.tensor, of_rows: tl.tensor, other: tl.tensor) -> tl.tensor:
    """If each column has a scale too, the products of the scales would fill the registers."""
    return product * other * of_rows if len(other.shape) == 2 else product * (of_rows * other)


@triton.jit
def _scaled_sums(
    a: tl.tuple,
    top: tl.tensor,
    b: tl.tuple,
    left: tl.tensor,
    scales: tl.tuple,  # the first ones of a's halves and of b, and the strides of a's and b's
    count: tl.tensor,
    HALVES: tl.constexpr,
    TMA: tl.constexpr,
) -> tl.tuple:
    upper, lower = tl.zeros((_HALF, _BLOCK), tl.float32), tl.zeros((_HALF, _BLOCK), tl.float32)
    of_upper, of_lower, of_b, a_stride, b_stride = scales
    next_upper, next_lower = tl.load(of_upper, count > 0), tl.load(of_lower, count > 0)
    for k in range(count):
        # The rows' scales are asked for a step ahead, which Triton does not do itself.
        upper_scale, lower_scale, b_scale = next_upper, next_lower, tl.load(of_b + k * b_stride)
        ahead = tl.minimum(k + 1, count - 1).to(tl.int64) * a_stride
        next_upper, next_lower = tl.load(of_upper + ahead), tl.load(of_lower + ahead)
        right = _block(b, left, k, _BLOCK, TMA).T
        upper += _scaled(tl.dot(_block(a, top, k, _HALF, TMA), right), upper_scale, b_scale)
        if HALVES == 2:
            product = tl.dot(_block(a, top + _HALF, k, _HALF, TMA), right)
            lower += _scaled(product, lower_scale, b_scale)
    return upper, lower


@triton.jit
def _fp8_grouped_gemm_kernel(
    out: tl.tensor,
    rows: tl.tensor,
    row_scales: tl.tensor,
    weights: tl.tensor,
    weight_scales: tl.tensor,
    tiles: tl.tensor,
    biases: tl.tensor,
    height: tl.tensor,
    EXPERTS: tl.constexpr,
    LENGTH: tl.constexpr,  # in blocks
    WIDTH: tl.constexpr,
    FORWARD: tl.constexpr,  # the experts' matrices lie one below the other, and else side by side
    HALVES: tl.constexpr,
    TMA: tl.constexpr,
) -> None:
    ACROSS: tl.constexpr = (WIDTH + _BLOCK - 1) // _BLOCK
    ALONG: tl.constexpr = LENGTH if FORWARD else EXPERTS * LENGTH
    top, nth = tl.program_id(0) // ACROSS * (HALVES * _HALF), tl.program_id(0) % ACROSS
    cell, line = tiles + 3 * (top // _BLOCK), tl.arange(0, _HALF)[:, None]
    expert, first, end = tl.load(cell), tl.load(cell + 1) + top % _BLOCK, tl.load(cell + 2)
    if first >= end:
        return
    band, start = expert * ACROSS + nth if FORWARD else nth, 0 if FORWARD else expert * LENGTH
    of_rows, of_weights = row_scales + top + line, weight_scales + band * ((ALONG + 3) // 4 * 4)
    scales = of_rows, of_rows + (HALVES - 1) * _HALF, of_weights + start, height, 1
    a, b = (rows, LENGTH * _BLOCK, 0), (weights, ALONG * _BLOCK, start)
    halves = _scaled_sums(a, top, b, band * _BLOCK, scales, LENGTH, HALVES, TMA)
    column = nth * _BLOCK + tl.arange(0, _BLOCK)[None, :]
    for i in tl.static_range(HALVES):
        row, total = (first + i * _HALF + line).to(tl.int64), halves[i]
        if biases is not None:
            total += tl.load(biases + expert * WIDTH + column, mask=column < WIDTH, other=0.0)
        tl.store(out + row * WIDTH + column, total, mask=(row < end) & (column < WIDTH))


@triton.jit
def _fp8_weight_gradients_kernel(
    totals: tl.tensor,
    gradients: tl.tensor,
    gradient_scales: tl.tensor,
    inputs: tl.tensor,
    input_scales: tl.tensor,
    counts: tl.tensor,
    distances: tl.tensor,
    length: tl.tensor,
    BINS: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    ADD: tl.constexpr,
    MULTIPLE: tl.constexpr,
    HALVES: tl.constexpr,
    TMA: tl.constexpr,
) -> None:
    expert, others = tl.program_id(1), tl.arange(0, BINS)
    earlier = tl.load(counts + others, mask=others < expert, other=0)
    start = tl.sum((earlier + _BLOCK - 1) // _BLOCK)
    count = (tl.load(counts + expert) + _BLOCK - 1) // _BLOCK
    distance = tl.multiple_of(tl.load(distances + expert), MULTIPLE)
    if (distance < 0) | ((count == 0) & ADD):
        return
    ACROSS: tl.constexpr = (WIDTH + _BLOCK - 1) // _BLOCK
    top, left = tl.program_id(0) // ACROSS * (HALVES * _HALF), tl.program_id(0) % ACROSS * _BLOCK
    line, column = top + tl.arange(0, _HALF)[:, None], left + tl.arange(0, _BLOCK)[None, :]
    gradient_scales += start.to(tl.int64) * HEIGHT
    of_upper, of_lower = gradient_scales + line % HEIGHT, gradient_scales + (line + _HALF) % HEIGHT
    of_inputs = input_scales + start.to(tl.int64) * WIDTH + column % WIDTH
    scales = of_upper, of_lower, of_inputs, HEIGHT, WIDTH
    a, b = (gradients, length, start), (inputs, length, start)
    halves = _scaled_sums(a, top, b, left, scales, count, HALVES, TMA)
    for i in tl.static_range(HALVES):
        row, gradient = line + i * _HALF, halves[i]
        total, exists = totals + distance + row * WIDTH + column, (row < HEIGHT) & (column < WIDTH)
        if ADD:
            gradient += tl.load(total, mask=exists).to(tl.float32)
        tl.store(total, gradient, mask=exists)


# A tile's halves, and the launcher. A gradient's columns have scales too, which need registers.
_GEMM = 2, Launcher(_fp8_grouped_gemm_kernel, num_warps=4, num_stages=3)
_WEIGHT_GRADIENTS = 1, Launcher(_fp8_weight_gradients_kernel, num_warps=4, num_stages=3)


def _operands(a: Operand, b: Operand) -> tuple[tuple[Any, ...], bool]:
    if not (is_hopper(a.values.get_device()) and triton_is_known()):
        return (*a[:2], *b[:2]), False
    left = TensorDescriptor.from_tensor(a.values, [options.BLOCK // 2, options.BLOCK])
    right = TensorDescriptor.from_tensor(b.values, [options.BLOCK, options.BLOCK])
    return (left, a.scales, right, b.scales), True


def grouped_gemm(
    rows: Operand, weights: Operand, sorting: Sorting, forward: bool, biases: Any, out: Tensor
) -> None:
    """`out` has the sorted rows, with no padding."""
    (height, length), width, (halves, launch) = rows.values.shape, out.size(1), _GEMM
    operands, by_tma = _operands(rows, weights)
    sizes = height, len(sorting.counts), blocks(length), width, forward, halves, by_tma
    launch(
        2 // halves * blocks(height) * blocks(width), (out, *operands, sorting.tiles, biases), sizes
    )


def weight_gradients(
    gradients: Operand, inputs: Operand, sorting: Sorting, totals: Matrices, add: bool
) -> None:
    """From casts by column. The totals are contiguous, and an expert with None is skipped."""
    (lowest, table), (halves, launch) = located(totals), _WEIGHT_GRADIENTS
    (height, width), bins = lowest.shape, triton.next_power_of_2(len(totals))
    operands, by_tma = _operands(gradients, inputs)
    sizes = inputs.values.size(1), bins, height, width, add, table.multiple, halves, by_tma
    grid = 2 // halves * blocks(height) * blocks(width), len(totals)
    launch(grid, (lowest, *operands, sorting.counts, table.distances), sizes)
