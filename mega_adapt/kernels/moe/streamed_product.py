"""The plain product of sorted rows on Hopper, where the copy engine (TMA) loads both sides.

One program stays on each multiprocessor, and loads its next tile while it stores the last. The
engine sees all experts' matrices as one tensor whose first index is a distance from the lowest.
"""

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from ..internals import triton_is_known
from ..launch import Launcher
from .options import TILE_ROWS, Sorting
from .table import UNIT, Table
from .tiling import is_hopper, pieces_of

_COLUMNS, _DEPTH = 256, 64


@triton.jit
def _streamed_product_kernel(
    products: tl.tensor,
    tiles: tl.tensor,
    tiles_used: tl.tensor,
    distances: tl.tensor,
    rows: tl.tensor_descriptor,
    matrices: tl.tensor_descriptor,
    LENGTH: tl.constexpr,
    WIDTH: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    UNIT: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    across: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    count = tl.load(tiles_used) * across
    for work in tl.range(tl.program_id(0), count, tl.num_programs(0), flatten=True):
        cell, first_column = tiles + 3 * (work // across), work % across * COLUMNS
        start, end = tl.load(cell + 1), tl.load(cell + 2)
        matrix = (tl.load(distances + tl.load(cell)) // UNIT).to(tl.int32)
        total = tl.zeros((ROWS, COLUMNS), tl.float32)
        for done in range(0, LENGTH, DEPTH):
            a = rows.load([start, done])
            if TRANSPOSED:
                b = matrices.load([matrix, first_column, done]).reshape(COLUMNS, DEPTH).T
            else:
                b = matrices.load([matrix, done, first_column]).reshape(DEPTH, COLUMNS)
            total = tl.dot(a, b, total)
        row = start + tl.arange(0, ROWS)[:, None]
        halves = pieces_of(total.to(products.dtype.element_ty), 2)
        for i in tl.static_range(2):
            column = first_column + i * (COLUMNS // 2) + tl.arange(0, COLUMNS // 2)[None, :]
            inside = (row < end) & (column < WIDTH)
            tl.store(products + row.to(tl.int64) * WIDTH + column, halves[i], mask=inside)


_streamed_product = Launcher(_streamed_product_kernel, num_warps=8, num_stages=4)


def can_stream(rows: Tensor, matrix: Tensor, table: Table) -> bool:
    aligned = table.multiple == UNIT and not matrix.data_ptr() % 16
    fits = rows.numel() > 0 and rows.itemsize == 2 and table.span < 2**31 * UNIT - UNIT
    dense = matrix.is_contiguous() and not matrix.size(0) % 16 and not matrix.size(1) % 16
    return aligned and fits and dense and is_hopper(rows.get_device()) and triton_is_known()


def streamed_product(
    rows: Tensor, sorting: Sorting, lowest: Tensor, table: Table, transposed: bool, products: Tensor
) -> None:
    shape, strides = [table.span // UNIT + 1, *lowest.shape], [UNIT, lowest.size(1), 1]
    block = [1, _COLUMNS, _DEPTH] if transposed else [1, _DEPTH, _COLUMNS]
    sides = (
        TensorDescriptor.from_tensor(rows, [TILE_ROWS, _DEPTH]),
        TensorDescriptor(lowest, shape, strides, block),
    )
    _streamed_product(
        _multiprocessors(rows.get_device()),
        (products, sorting.tiles, sorting.tiles_used, table.distances, *sides),
        (rows.size(1), products.size(1), transposed, UNIT, TILE_ROWS, _COLUMNS, _DEPTH),
    )


@functools.cache
def _multiprocessors(device: int) -> int:
    return 3 if device < 0 else torch.cuda.get_device_properties(device).multi_processor_count
