"""The products and the weight gradients on Hopper, where the copy engine (TMA) moves tiles.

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
from ..launch import Launcher, Tensors
from .activation import store_activated
from .options import TILE_ROWS, Activation, Sorting
from .table import UNIT, Table
from .tiling import is_hopper, pieces_of, tile_of

_LINES, _COLUMNS, _DEPTH = 128, 256, 64
_FEW_ROWS = 2048  # an expert, below which the total's traffic rivals the product


@triton.jit
def _hopper_activated_kernel(
    tokens: tl.tensor,
    weights: tl.tensor,
    biases: tl.tensor,
    after: tl.tensor,
    before: tl.tensor,
    slot_of_row: tl.tensor,
    tiles: tl.tensor,
    tiles_used: tl.tensor,
    distances: tl.tensor,
    matrices: tl.tensor_descriptor,
    K: tl.constexpr,
    HIDDEN: tl.constexpr,
    WIDTH: tl.constexpr,
    FUNCTION: tl.constexpr,
    GATED: tl.constexpr,
    CLAMP: tl.constexpr,
    OFFSET: tl.constexpr,
    UNIT: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """As the next kernel, but for the tokens, which the engine cannot gather."""
    lanes: tl.constexpr = 2 * COLUMNS if GATED else COLUMNS
    count = tl.load(tiles_used) * ((WIDTH + COLUMNS - 1) // COLUMNS)
    finished = tl.program_id(0) - tl.num_programs(0)  # or the next tile's loads would wait for it
    for work in tl.range(tl.program_id(0), count, tl.num_programs(0), flatten=True):
        cell, first_column = tile_of(tiles, work, WIDTH, COLUMNS)
        row = tl.minimum(tl.load(cell + 1) + tl.arange(0, ROWS), tl.load(cell + 2) - 1)
        matrix = (tl.load(distances + tl.load(cell)) // UNIT).to(tl.int32)
        token = (tl.load(slot_of_row + row) // K)[:, None]
        total = tl.zeros((ROWS, lanes), tl.float32)
        for done in range(0, HIDDEN, DEPTH):
            along = done + tl.arange(0, DEPTH)[None, :]
            # Flattening forgets these two facts, and without them the loads would not run ahead.
            place = tl.multiple_of(token.to(tl.int64) * HIDDEN + along, [1, 16])
            place = tl.max_contiguous(place, [1, DEPTH])
            if HIDDEN % DEPTH == 0:
                a = tl.load(tokens + place)
            else:
                a = tl.load(tokens + place, mask=along < HIDDEN, other=0.0)
            b = matrices.load([matrix, 0, first_column, done]).reshape(lanes, DEPTH)
            total = tl.dot(a, b.T, total)
        finished += tl.num_programs(0)
        cell, first_column = tile_of(tiles, finished, WIDTH, COLUMNS)
        store_activated(
            total, cell, first_column, weights, slot_of_row, biases, after, before,
            WIDTH, COLUMNS, FUNCTION, GATED, CLAMP, OFFSET,
        )  # fmt: skip


@triton.jit
def _hopper_product_kernel(
    tiles: tl.tensor,
    tiles_used: tl.tensor,
    distances: tl.tensor,
    rows: tl.tensor_descriptor,
    matrices: tl.tensor_descriptor,
    products: tl.tensor_descriptor,  # after ROWS spare rows, as a store takes no negative index
    LENGTH: tl.constexpr,
    WIDTH: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    UNIT: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """One program stays on each multiprocessor, and loads its next tile as it stores the last."""
    count = tl.load(tiles_used) * ((WIDTH + COLUMNS - 1) // COLUMNS)
    for work in tl.range(tl.program_id(0), count, tl.num_programs(0), flatten=True):
        cell, first_column = tile_of(tiles, work, WIDTH, COLUMNS)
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
        halves = pieces_of(total.to(products.dtype), 2)
        lacking = tl.maximum(start + ROWS - end, 0)  # these rows fall off the window's end
        for i in tl.static_range(2):
            corner = [start + ROWS - lacking, lacking, first_column + i * (COLUMNS // 2)]
            products.store(corner, halves[i].reshape(1, ROWS, COLUMNS // 2))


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


_activated, _product, _weight_gradients = (
    Launcher(kernel, takes_descriptors=True, num_warps=8, num_stages=4)
    for kernel in (
        _hopper_activated_kernel,
        _hopper_product_kernel,
        _hopper_weight_gradients_kernel,
    )
)


def serves(rows: Tensor, matrix: Tensor, table: Table) -> bool:
    aligned = table.multiple == UNIT and not matrix.data_ptr() % 16
    fits = rows.numel() > 0 and rows.itemsize == 2 and table.span < 2**31 * UNIT - UNIT
    dense = matrix.is_contiguous() and not matrix.size(0) % 16 and not matrix.size(1) % 16
    return aligned and fits and dense and is_hopper(rows.get_device()) and triton_is_known()


def activated_product(
    tensors: Tensors, k: int, sorting: Sorting, lowest: Tensor, table: Table, activation: Activation
) -> None:
    """`tensors` are the kernel's first five."""
    parts = 1 + activation.gated
    width, hidden, columns = lowest.size(0) // parts, lowest.size(1), _COLUMNS // parts
    matrices = _all(lowest.view(parts, width, hidden), table, parts, columns, _DEPTH)
    _activated(
        _multiprocessors(lowest.get_device()),
        (
            *tensors,
            sorting.slot_of_row,
            sorting.tiles,
            sorting.tiles_used,
            table.distances,
            matrices,
        ),
        (k, hidden, width, *activation, UNIT, TILE_ROWS, columns, _DEPTH),
    )


def product(
    rows: Tensor, sorting: Sorting, lowest: Tensor, table: Table, transposed: bool
) -> Tensor:
    products = rows.new_empty(TILE_ROWS + rows.size(0), lowest.size(0 if transposed else 1))
    block = (_COLUMNS, _DEPTH) if transposed else (_DEPTH, _COLUMNS)
    sides = TensorDescriptor.from_tensor(rows, [TILE_ROWS, _DEPTH]), _all(lowest, table, *block)
    result = _windows(products, TILE_ROWS, _COLUMNS // 2)
    _product(
        _multiprocessors(rows.get_device()),
        (sorting.tiles, sorting.tiles_used, table.distances, *sides, result),
        (rows.size(1), products.size(1), transposed, UNIT, TILE_ROWS, _COLUMNS, _DEPTH),
    )
    return products[TILE_ROWS:]


def weight_gradients(
    left: Tensor, right: Tensor, sorting: Sorting, lowest: Tensor, table: Table, add: bool
) -> None:
    (height, width), experts = lowest.shape, sorting.counts.size(0)
    prefetch = add and lowest.itemsize == 4 and lowest.is_cuda and len(left) < _FEW_ROWS * experts
    sides = _windows(left, _DEPTH, _LINES), _windows(right, _DEPTH, _COLUMNS)
    _weight_gradients(
        (-(-height // _LINES) * -(-width // _COLUMNS), experts),
        (lowest, sorting.offsets, table.distances, *sides, _all(lowest, table, _LINES, _COLUMNS)),
        (height, width, add, prefetch, UNIT, _LINES, _COLUMNS, _DEPTH),
    )


def _all(lowest: Tensor, table: Table, *block: int) -> TensorDescriptor:
    shape, strides = [table.span // UNIT + 1, *lowest.shape], [UNIT, *lowest.stride()]
    return TensorDescriptor(lowest, shape, strides, [1, *block])


def _windows(rows: Tensor, lines: int, columns: int) -> TensorDescriptor:
    """Element [i, j] is row i + j, so a tile that starts at any j but 0 has fewer rows."""
    count, width = rows.shape
    return TensorDescriptor(rows, [count, lines, width], [width, width, 1], [1, lines, columns])


@functools.cache
def _multiprocessors(device: int) -> int:
    return 3 if device < 0 else torch.cuda.get_device_properties(device).multi_processor_count
