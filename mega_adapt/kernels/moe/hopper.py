"""The plain products and the weight gradients on Hopper, where the copy engine (TMA) moves tiles.

The engine sees all experts' matrices as one tensor, whose first index is a distance in UNITs from
the lowest of them. It loads zeros from past a tensor's edges, and stores nothing there.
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

_LINES, _COLUMNS, _DEPTH = 128, 256, 64
_FEW_ROWS = 2048  # an expert, below which the total's traffic rivals the product


@triton.jit
def _hopper_product_kernel(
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
    """One program stays on each multiprocessor, and loads its next tile as it stores the last."""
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


@triton.jit
def _prefetch_512_bytes(address: tl.tensor, wanted: tl.tensor) -> None:
    code: tl.constexpr = """{
        .reg .pred wanted; setp.ne.b32 wanted, $2, 0; mov.u32 $0, 0;
        @wanted cp.async.bulk.prefetch.L2.global [$1], 512;
    }"""
    tl.inline_asm_elementwise(code, "=r,l,r", [address, wanted.to(tl.int32)], tl.int32, False, 1)


@triton.jit
def _hopper_weight_gradients_kernel(
    lowest: tl.tensor,
    offsets: tl.tensor,
    distances: tl.tensor,
    left: tl.tensor_descriptor,
    right: tl.tensor_descriptor,
    totals: tl.tensor_descriptor,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    ADD: tl.constexpr,
    PREFETCH: tl.constexpr,
    UNIT: tl.constexpr,
    LINES: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    expert = tl.program_id(1)
    start, end = tl.load(offsets + expert), tl.load(offsets + expert + 1)
    distance = tl.load(distances + expert)
    if (distance < 0) | ((start == end) & ADD):
        return
    across: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    line, column = tl.program_id(0) // across * LINES, tl.program_id(0) % across * COLUMNS
    run = tl.arange(0, LINES * COLUMNS // 128)  # of 128 numbers of the total
    run_line, run_column = line + run // (COLUMNS // 128), column + run % (COLUMNS // 128) * 128
    run_step = tl.where((run_line < HEIGHT) & (run_column + 128 <= WIDTH), 4 + run % 8, -1)

    gradient = tl.zeros((LINES, COLUMNS), tl.float32)
    for first in range(start, end, DEPTH):
        if PREFETCH:  # an eighth a step, so that the operands never queue behind it for long
            address = lowest + distance + run_line * WIDTH + run_column
            _prefetch_512_bytes(address, run_step == (end - first) // DEPTH)
        short = tl.minimum(end - first - DEPTH, 0)  # zeros stand in for the next expert's rows
        a = left.load([first, short, line]).reshape(DEPTH, LINES)
        b = right.load([first, short, column]).reshape(DEPTH, COLUMNS)
        gradient = tl.dot(a.T, b, gradient)
    place = (distance // UNIT).to(tl.int32), line, column
    tile = gradient.to(lowest.dtype.element_ty).reshape(1, LINES, COLUMNS)
    if ADD:  # the cache does the adding, and only this program adds here: the sum is deterministic
        totals.atomic_add(place, tile)
    else:
        totals.store(place, tile)


_weight_gradients = Launcher(
    _hopper_weight_gradients_kernel, takes_descriptors=True, num_warps=8, num_stages=4
)
_product = Launcher(_hopper_product_kernel, takes_descriptors=True, num_warps=8, num_stages=4)


def serves(rows: Tensor, matrix: Tensor, table: Table) -> bool:
    aligned = table.multiple == UNIT and not matrix.data_ptr() % 16
    fits = rows.numel() > 0 and rows.itemsize == 2 and table.span < 2**31 * UNIT - UNIT
    dense = matrix.is_contiguous() and not matrix.size(0) % 16 and not matrix.size(1) % 16
    return aligned and fits and dense and is_hopper(rows.get_device()) and triton_is_known()


def product(
    rows: Tensor, sorting: Sorting, lowest: Tensor, table: Table, transposed: bool, products: Tensor
) -> None:
    block = (_COLUMNS, _DEPTH) if transposed else (_DEPTH, _COLUMNS)
    sides = TensorDescriptor.from_tensor(rows, [TILE_ROWS, _DEPTH]), _all(lowest, table, *block)
    _product(
        _multiprocessors(rows.get_device()),
        (products, sorting.tiles, sorting.tiles_used, table.distances, *sides),
        (rows.size(1), products.size(1), transposed, UNIT, TILE_ROWS, _COLUMNS, _DEPTH),
    )


def weight_gradients(
    left: Tensor, right: Tensor, sorting: Sorting, lowest: Tensor, table: Table, add: bool
) -> None:
    (height, width), experts = lowest.shape, sorting.counts.size(0)
    prefetch = add and lowest.itemsize == 4 and lowest.is_cuda and len(left) < _FEW_ROWS * experts
    described = _steps(left, _LINES), _steps(right, _COLUMNS), _all(lowest, table, _LINES, _COLUMNS)
    _weight_gradients(
        (-(-height // _LINES) * -(-width // _COLUMNS), experts),
        (lowest, sorting.offsets, table.distances, *described),
        (height, width, add, prefetch, UNIT, _LINES, _COLUMNS, _DEPTH),
    )


def _all(lowest: Tensor, table: Table, lines: int, columns: int) -> TensorDescriptor:
    shape, strides = [table.span // UNIT + 1, *lowest.shape], [UNIT, lowest.size(1), 1]
    return TensorDescriptor(lowest, shape, strides, [1, lines, columns])


def _steps(rows: Tensor, columns: int) -> TensorDescriptor:
    """Element [i, j] is row i + j, so a tile that starts at a negative j has fewer rows."""
    count, width = rows.shape
    return TensorDescriptor(rows, [count, _DEPTH, width], [width, width, 1], [1, _DEPTH, columns])


@functools.cache
def _multiprocessors(device: int) -> int:
    return 3 if device < 0 else torch.cuda.get_device_properties(device).multi_processor_count
