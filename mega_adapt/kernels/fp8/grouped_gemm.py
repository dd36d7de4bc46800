"""The experts' GEMMs on casts, in which each expert's rows begin a block.

The tensor cores sum one block at a time, and each sum is scaled and added in fp32.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from ..launch import Launcher
from ..moe.options import Matrices, Sorting
from ..moe.table import located
from . import options
from .options import Operand, blocks

_BLOCK = tl.constexpr(options.BLOCK)


@triton.jit
def _scaled_sum(a: tl.tuple, b: tl.tuple, count: tl.tensor, BLOCK_M: tl.constexpr) -> tl.tensor:
    """Each has the addresses of its first block and of its scales, and the scales' stride."""
    along, total = tl.arange(0, _BLOCK)[None, :], tl.zeros((BLOCK_M, _BLOCK), tl.float32)
    for k in range(count):
        left, right = tl.load(a[0] + k * _BLOCK + along), tl.load(b[0] + k * _BLOCK + along)
        total += tl.dot(left, right.T) * (tl.load(a[1] + k * a[2]) * tl.load(b[1] + k * b[2]))
    return total


@triton.jit
def _fp8_grouped_gemm_kernel(
    rows: tl.tensor,
    row_scales: tl.tensor,
    weights: tl.tensor,
    weight_scales: tl.tensor,
    tiles: tl.tensor,
    biases: tl.tensor,
    out: tl.tensor,
    height: tl.tensor,
    EXPERTS: tl.constexpr,
    LENGTH: tl.constexpr,  # in blocks
    WIDTH: tl.constexpr,
    FORWARD: tl.constexpr,  # the experts' matrices lie one below the other, and else side by side
    BLOCK_M: tl.constexpr,
) -> None:
    ACROSS: tl.constexpr = (WIDTH + _BLOCK - 1) // _BLOCK
    ALONG: tl.constexpr = LENGTH if FORWARD else EXPERTS * LENGTH
    top, nth = tl.program_id(0) // ACROSS * BLOCK_M, tl.program_id(0) % ACROSS
    cell, line, lane = tiles + 3 * (top // _BLOCK), tl.arange(0, BLOCK_M), tl.arange(0, _BLOCK)
    expert, first, end = tl.load(cell), tl.load(cell + 1) + top % _BLOCK, tl.load(cell + 2)
    if first >= end:
        return
    band = (expert * ACROSS + nth if FORWARD else nth).to(tl.int64)
    start = 0 if FORWARD else expert * LENGTH
    row = (top + line)[:, None].to(tl.int64)
    matrix = weights + ((band * _BLOCK + lane[:, None]) * ALONG + start) * _BLOCK
    a = rows + row * (LENGTH * _BLOCK), row_scales + row, height
    b = matrix, weight_scales + band * ((ALONG + 3) // 4 * 4) + start, 1
    total = _scaled_sum(a, b, LENGTH, BLOCK_M)
    row, column = (first + line)[:, None].to(tl.int64), nth * _BLOCK + lane[None, :]
    if biases is not None:
        total += tl.load(biases + expert * WIDTH + column, mask=column < WIDTH, other=0.0)
    tl.store(out + row * WIDTH + column, total, mask=(row < end) & (column < WIDTH))


@triton.jit
def _fp8_weight_gradients_kernel(
    gradients: tl.tensor,
    gradient_scales: tl.tensor,
    inputs: tl.tensor,
    input_scales: tl.tensor,
    counts: tl.tensor,
    totals: tl.tensor,
    distances: tl.tensor,
    length: tl.tensor,
    BINS: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    ADD: tl.constexpr,
    MULTIPLE: tl.constexpr,
    BLOCK_M: tl.constexpr,
) -> None:
    expert, others = tl.program_id(1), tl.arange(0, BINS)
    earlier = tl.load(counts + others, mask=others < expert, other=0)
    start = tl.sum((earlier + _BLOCK - 1) // _BLOCK).to(tl.int64)
    count = (tl.load(counts + expert) + _BLOCK - 1) // _BLOCK
    distance = tl.multiple_of(tl.load(distances + expert), MULTIPLE)
    if (distance < 0) | ((count == 0) & ADD):
        return
    ACROSS: tl.constexpr = (WIDTH + _BLOCK - 1) // _BLOCK
    row = tl.program_id(0) // ACROSS * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    lane = tl.program_id(0) % ACROSS * _BLOCK + tl.arange(0, _BLOCK)
    gradients += row.to(tl.int64) * length + start * _BLOCK
    inputs += lane[:, None].to(tl.int64) * length + start * _BLOCK
    a = gradients, gradient_scales + start * HEIGHT + row % HEIGHT, HEIGHT
    b = inputs, input_scales + start * WIDTH + lane[None, :] % WIDTH, WIDTH
    gradient = _scaled_sum(a, b, count, BLOCK_M)
    total, exists = totals + distance + row * WIDTH + lane, (row < HEIGHT) & (lane < WIDTH)
    if ADD:
        gradient += tl.load(total, mask=exists).to(tl.float32)
    tl.store(total, gradient, mask=exists)


# A tile's rows, and the launcher.
_GEMM = 64, Launcher(_fp8_grouped_gemm_kernel, num_warps=4, num_stages=3)
_WEIGHT_GRADIENTS = 64, Launcher(_fp8_weight_gradients_kernel, num_warps=4, num_stages=3)


def grouped_gemm(
    rows: Operand, weights: Operand, sorting: Sorting, forward: bool, biases: Any, out: Tensor
) -> None:
    """`out` has the sorted rows, with no padding."""
    (height, length), width, (tile, launch) = rows.values.shape, out.size(1), _GEMM
    tensors = *rows[:2], *weights[:2], sorting.tiles, biases, out
    sizes = height, len(sorting.counts), blocks(length), width, forward, tile
    launch(height // tile * blocks(width), tensors, sizes)


def weight_gradients(
    gradients: Operand, inputs: Operand, sorting: Sorting, totals: Matrices, add: bool
) -> None:
    """From casts by column. The totals are contiguous, and an expert with None is skipped."""
    (lowest, table), (tile, launch) = located(totals), _WEIGHT_GRADIENTS
    (height, width), bins = lowest.shape, triton.next_power_of_2(len(totals))
    tensors = *gradients[:2], *inputs[:2], sorting.counts, lowest, table.distances
    sizes = inputs.values.size(1), bins, height, width, add, table.multiple, tile
    launch((-(-height // tile) * blocks(width), len(totals)), tensors, sizes)
