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

_BLOCK = tl.constexpr(options.BLOCK)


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
def _scaled_sums(
    a: tl.tuple,
    top: tl.tensor,
    b: tl.tuple,
    lefts: tl.tuple,  # of the tile's parts
    scales: tl.tuple,  # the first ones of a and of b's parts, and the strides of a's and b's
    count: tl.tensor,
    PART: tl.constexpr,
    TMA: tl.constexpr,
) -> tl.tuple:
    of_a, of_b, a_stride, b_stride = scales
    totals = ()
    for _ in tl.static_range(len(lefts)):
        totals += (tl.zeros((_BLOCK, PART), tl.float32),)
    next_scale = tl.load(of_a, count > 0)
    for k in range(count):
        # The rows' scales are asked for a step ahead, which Triton does not do itself.
        a_scale = next_scale
        next_scale = tl.load(of_a + tl.minimum(k + 1, count - 1).to(tl.int64) * a_stride)
        rows, sums = _block(a, top, k, _BLOCK, TMA), ()
        for i in tl.static_range(len(lefts)):
            b_scale = tl.load(of_b[i] + k * b_stride)
            product = tl.dot(rows, _block(b, lefts[i], k, PART, TMA).T)
            if len(b_scale.shape):  # the products of these scales would fill the registers
                sums += (totals[i] + product * b_scale * a_scale,)
            else:
                sums += (totals[i] + product * (b_scale * a_scale),)
        totals = sums
    return totals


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
    PART: tl.constexpr,
    PARTS: tl.constexpr,
    TMA: tl.constexpr,
) -> None:
    ACROSS: tl.constexpr = (WIDTH + PART * PARTS - 1) // (PART * PARTS)
    PADDED: tl.constexpr = (WIDTH + _BLOCK - 1) // _BLOCK * _BLOCK
    ALONG: tl.constexpr = LENGTH if FORWARD else EXPERTS * LENGTH
    band, left = tl.program_id(0) // ACROSS, tl.program_id(0) % ACROSS * (PART * PARTS)
    cell, line = tiles + 3 * band, tl.arange(0, _BLOCK)[:, None]
    expert, first, end = tl.load(cell), tl.load(cell + 1), tl.load(cell + 2)
    if first >= end:
        return
    above, start = expert * PADDED if FORWARD else 0, 0 if FORWARD else expert * LENGTH
    lefts, of_weights = (), ()
    for i in tl.static_range(PARTS):
        lefts += (above + tl.minimum(left + i * PART, PADDED - PART),)
        of_weights += (weight_scales + lefts[i] // _BLOCK * ((ALONG + 3) // 4 * 4) + start,)
    scales = row_scales + band * _BLOCK + line, of_weights, height, 1
    a, b = (rows, LENGTH * _BLOCK, 0), (weights, ALONG * _BLOCK, start)
    parts = _scaled_sums(a, band * _BLOCK, b, lefts, scales, LENGTH, PART, TMA)
    row = (first + line).to(tl.int64)
    for i in tl.static_range(PARTS):
        column, total = left + i * PART + tl.arange(0, PART)[None, :], parts[i]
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
    PART: tl.constexpr,
    PARTS: tl.constexpr,
    TMA: tl.constexpr,
) -> None:
    expert, others = tl.program_id(1), tl.arange(0, BINS)
    earlier = tl.load(counts + others, mask=others < expert, other=0)
    start = tl.sum((earlier + _BLOCK - 1) // _BLOCK)
    count = (tl.load(counts + expert) + _BLOCK - 1) // _BLOCK
    distance = tl.multiple_of(tl.load(distances + expert), MULTIPLE)
    if (distance < 0) | ((count == 0) & ADD):
        return
    ACROSS: tl.constexpr = (WIDTH + PART * PARTS - 1) // (PART * PARTS)
    PADDED: tl.constexpr = (WIDTH + _BLOCK - 1) // _BLOCK * _BLOCK
    top, left = tl.program_id(0) // ACROSS * _BLOCK, tl.program_id(0) % ACROSS * (PART * PARTS)
    row, across = top + tl.arange(0, _BLOCK)[:, None], tl.arange(0, PART)[None, :]
    lefts, of_inputs = (), ()
    for i in tl.static_range(PARTS):
        lefts += (tl.minimum(left + i * PART, PADDED - PART),)
        of_inputs += (input_scales + start.to(tl.int64) * WIDTH + (lefts[i] + across) % WIDTH,)
    of_gradients = gradient_scales + start.to(tl.int64) * HEIGHT + row % HEIGHT
    scales = of_gradients, of_inputs, HEIGHT, WIDTH
    a, b = (gradients, length, start), (inputs, length, start)
    parts = _scaled_sums(a, top, b, lefts, scales, count, PART, TMA)
    for i in tl.static_range(PARTS):
        column, gradient = left + i * PART + across, parts[i]
        total, exists = totals + distance + row * WIDTH + column, (row < HEIGHT) & (column < WIDTH)
        if ADD:
            gradient += tl.load(total, mask=exists).to(tl.float32)
        tl.store(total, gradient, mask=exists)


# The width of a tile's parts, their number, and the launcher.
_GEMM = 128, 2, Launcher(_fp8_grouped_gemm_kernel, num_warps=8, num_stages=4)
_WEIGHT_GRADIENTS = 64, 2, Launcher(_fp8_weight_gradients_kernel, num_warps=4, num_stages=3)


def _operands(a: Operand, b: Operand, part: int) -> tuple[tuple[Any, ...], bool]:
    if not (is_hopper(a.values.get_device()) and triton_is_known()):
        return (*a[:2], *b[:2]), False
    left = TensorDescriptor.from_tensor(a.values, [options.BLOCK, options.BLOCK])
    right = TensorDescriptor.from_tensor(b.values, [part, options.BLOCK])
    return (left, a.scales, right, b.scales), True


def grouped_gemm(
    rows: Operand, weights: Operand, sorting: Sorting, forward: bool, biases: Any, out: Tensor
) -> None:
    """`out` has the sorted rows, with no padding."""
    (height, length), width, (part, parts, launch) = rows.values.shape, out.size(1), _GEMM
    operands, by_tma = _operands(rows, weights, part)
    sizes = height, len(sorting.counts), blocks(length), width, forward, part, parts, by_tma
    grid = blocks(height) * -(-width // (part * parts))
    launch(grid, (out, *operands, sorting.tiles, biases), sizes)


def weight_gradients(
    gradients: Operand, inputs: Operand, sorting: Sorting, totals: Matrices, add: bool
) -> None:
    """From casts by column. The totals are contiguous, and an expert with None is skipped."""
    (lowest, table), (part, parts, launch) = located(totals), _WEIGHT_GRADIENTS
    (height, width), bins = lowest.shape, triton.next_power_of_2(len(totals))
    operands, by_tma = _operands(gradients, inputs, part)
    sizes = inputs.values.size(1), bins, height, width, add, table.multiple, part, parts, by_tma
    grid = blocks(height) * -(-width // (part * parts)), len(totals)
    launch(grid, (lowest, *operands, sorting.counts, table.distances), sizes)
