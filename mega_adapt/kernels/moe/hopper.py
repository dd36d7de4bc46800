"""The products and the weight gradients on Hopper, where the copy engine (TMA) moves tiles.

The engine sees all experts' matrices as one tensor, whose first index is a distance in UNITs from
the lowest of them. It loads zeros from past a tensor's edges, and stores nothing there. It cannot
gather, so tokens come by plain loads.
"""

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from ..activation.options import Activation
from ..internals import triton_is_known
from ..launch import Launcher, Tensors
from ..persistent import programs
from .activation import store_activated
from .options import TILE_ROWS, Sorting
from .table import UNIT, Table
from .tiling import indirect, is_hopper, pieces_of, tile_of, token_of, wrapped

_LINES, _COLUMNS, _DEPTH, _STAGES = 128, 256, 64, 4
_FEW_ROWS = 2048  # an expert, below which the total's traffic rivals the product


@triton.jit
def _gathered(
    tokens: tl.tensor, token: tl.tensor, done: tl.tensor, HIDDEN: tl.constexpr, DEPTH: tl.constexpr
) -> tl.tensor:
    along = done + tl.arange(0, DEPTH)[None, :]
    # Flattening forgets these two facts, and without them the loads would not run ahead.
    place = tl.multiple_of(token[:, None].to(tl.int64) * HIDDEN + along, [1, 16])
    place = tl.max_contiguous(place, [1, DEPTH])
    if HIDDEN % DEPTH == 0:
        tile = tl.load(tokens + place)
    else:
        tile = tl.load(tokens + place, mask=along < HIDDEN, other=0.0)
    return tile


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
    """A program takes tile after tile, and loads its next tile as it stores the last."""
    lanes: tl.constexpr = 2 * COLUMNS if GATED else COLUMNS
    count = tl.load(tiles_used) * ((WIDTH + COLUMNS - 1) // COLUMNS)
    finished = tl.program_id(0) - tl.num_programs(0)  # or the next tile's loads would wait for it
    for work in tl.range(tl.program_id(0), count, tl.num_programs(0), flatten=True):
        cell, first_column = tile_of(tiles, work, WIDTH, COLUMNS)
        row = tl.minimum(tl.load(cell + 1) + tl.arange(0, ROWS), tl.load(cell + 2) - 1)
        matrix = (tl.load(distances + tl.load(cell)) // UNIT).to(tl.int32)
        token = token_of(slot_of_row, row, K)
        total = tl.zeros((ROWS, lanes), tl.float32)
        for done in range(0, HIDDEN, DEPTH):
            a = _gathered(tokens, token, done, HIDDEN, DEPTH)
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
    slot_of_row: tl.tensor,
    source: tl.tensor,  # tokens with K slots each; if K is None, a descriptor of rows
    matrices: tl.tensor_descriptor,
    products: tl.tensor_descriptor,  # after ROWS spare rows, as a store takes no negative index
    K: tl.constexpr,
    LENGTH: tl.constexpr,
    WIDTH: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    UNIT: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """As above, a program takes tile after tile."""
    count = tl.load(tiles_used) * ((WIDTH + COLUMNS - 1) // COLUMNS)
    finished = tl.program_id(0) - tl.num_programs(0)
    for work in tl.range(tl.program_id(0), count, tl.num_programs(0), flatten=True):
        cell, first_column = tile_of(tiles, work, WIDTH, COLUMNS)
        start, end = tl.load(cell + 1), tl.load(cell + 2)
        matrix = (tl.load(distances + tl.load(cell)) // UNIT).to(tl.int32)
        if K is not None:
            token = token_of(slot_of_row, tl.minimum(start + tl.arange(0, ROWS), end - 1), K)
        total = tl.zeros((ROWS, COLUMNS), tl.float32)
        for done in range(0, LENGTH, DEPTH):
            if K is None:
                a = source.load([start, done])
            else:
                a = _gathered(source, token, done, LENGTH, DEPTH)
            if TRANSPOSED:
                b = matrices.load([matrix, first_column, done]).reshape(COLUMNS, DEPTH).T
            else:
                b = matrices.load([matrix, done, first_column]).reshape(DEPTH, COLUMNS)
            total = tl.dot(a, b, total)
        if K is not None:
            finished += tl.num_programs(0)
            cell, first_column = tile_of(tiles, finished, WIDTH, COLUMNS)
            start, end = tl.load(cell + 1), tl.load(cell + 2)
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
def _runs(
    top: tl.tensor,
    left: tl.tensor,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    LINES: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tuple:
    """Where each run of 128 numbers of a tile begins in its matrix, and whether it lies inside."""
    run = tl.arange(0, LINES * COLUMNS // 128)
    line, column = top + run // (COLUMNS // 128), left + run % (COLUMNS // 128) * 128
    return line * WIDTH + column, (line < HEIGHT) & (column + 128 <= WIDTH)


@triton.jit
def _hopper_weight_gradients_kernel(
    lowest: tl.tensor,
    offsets: tl.tensor,
    distances: tl.tensor,
    slot_of_row: tl.tensor,
    tokens: tl.tensor,
    rows: tl.tensor_descriptor,
    totals: tl.tensor_descriptor,
    K: tl.constexpr,
    HIDDEN: tl.constexpr,
    WIDTH: tl.constexpr,
    TRANSPOSED: tl.constexpr,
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
    tokens += wrapped(line + tl.arange(0, LINES), HIDDEN, LINES)[None, :]
    if TRANSPOSED:
        top, left = column, line
        run, inside = _runs(top, left, WIDTH, HIDDEN, COLUMNS, LINES)
    else:
        top, left = line, column
        run, inside = _runs(top, left, HIDDEN, WIDTH, LINES, COLUMNS)
    # An eighth of the total a step, so that the operands never queue behind it for long.
    steps_left = tl.minimum(1 + tl.arange(0, run.shape[0]) % 8, (end - start) // DEPTH)

    gradient = tl.zeros((LINES, COLUMNS), tl.float32)
    for first in range(start, end, DEPTH):
        if PREFETCH:
            due = inside & (steps_left == (end - first) // DEPTH)
            _prefetch_512_bytes(lowest + distance + run, due)
        short = tl.minimum(end - first - DEPTH, 0)  # a last step begins with that many zeros
        row = first + short + tl.arange(0, DEPTH)[:, None]
        token = token_of(slot_of_row, tl.maximum(row, 0), K)
        a = tl.load(tokens + token.to(tl.int64) * HIDDEN, mask=row >= first, other=0.0)
        b = rows.load([first, short, column]).reshape(DEPTH, COLUMNS)
        gradient = tl.dot(a.T, b, gradient)
    tile = gradient.to(lowest.dtype.element_ty)
    if TRANSPOSED:
        tile = tile.T
    place, tile = ((distance // UNIT).to(tl.int32), top, left), tile.reshape(totals.block_shape)
    if ADD:  # the cache does the adding, and only this program adds here: the sum is deterministic
        totals.atomic_add(place, tile)
    else:
        totals.store(place, tile)


_activated = Launcher(_hopper_activated_kernel, num_warps=8, num_stages=_STAGES)
_product = Launcher(_hopper_product_kernel, num_warps=8, num_stages=_STAGES)
_weight_gradients = Launcher(
    _hopper_weight_gradients_kernel, num_warps=8, num_stages=indirect(_STAGES)
)


def serves(rows: Tensor, matrix: Tensor, table: Table) -> bool:
    aligned = table.multiple == UNIT and not matrix.data_ptr() % 16
    fits = rows.numel() > 0 and rows.itemsize == 2 and table.span < 2**31 * UNIT - UNIT
    dense = matrix.is_contiguous() and not matrix.size(0) % 16 and not matrix.size(1) % 16
    return aligned and fits and dense and is_hopper(rows.get_device()) and triton_is_known()


def activated_product(
    tensors: Tensors, sorting: Sorting, lowest: Tensor, table: Table, activation: Activation
) -> None:
    """`tensors` are the kernel's first five."""
    parts = 1 + activation.gated
    width, hidden, columns = lowest.size(0) // parts, lowest.size(1), _COLUMNS // parts
    matrices = _all(lowest.view(parts, width, hidden), table, parts, columns, _DEPTH)
    _activated(
        programs(lowest.get_device()),
        (
            *tensors,
            sorting.slot_of_row,
            sorting.tiles,
            sorting.tiles_used,
            table.distances,
            matrices,
        ),
        (sorting.k, hidden, width, *activation, UNIT, TILE_ROWS, columns, _DEPTH),
    )


def product(
    source: Tensor, k: int | None, sorting: Sorting, lowest: Tensor, table: Table, transposed: bool
) -> Tensor:
    length, width = source.size(1), lowest.size(0 if transposed else 1)
    products = source.new_empty(TILE_ROWS + sorting.slot_of_row.size(0), width)
    left = source if k else TensorDescriptor.from_tensor(source, [TILE_ROWS, _DEPTH])
    right = _all(lowest, table, *((_COLUMNS, _DEPTH) if transposed else (_DEPTH, _COLUMNS)))
    places = sorting.tiles, sorting.tiles_used, table.distances, sorting.slot_of_row
    _product(
        programs(source.get_device()),
        (*places, left, right, _windows(products, TILE_ROWS, _COLUMNS // 2)),
        (k, length, width, transposed, UNIT, TILE_ROWS, _COLUMNS, _DEPTH),
    )
    return products[TILE_ROWS:]


def weight_gradients(
    tokens: Tensor,
    rows: Tensor,
    sorting: Sorting,
    lowest: Tensor,
    table: Table,
    transposed: bool,
    add: bool,
) -> None:
    hidden, (count, width), experts = tokens.size(1), rows.shape, sorting.counts.size(0)
    prefetch = add and lowest.itemsize == 4 and lowest.is_cuda and count < _FEW_ROWS * experts
    totals = _all(lowest, table, *((_COLUMNS, _LINES) if transposed else (_LINES, _COLUMNS)))
    places = sorting.offsets, table.distances, sorting.slot_of_row
    _weight_gradients(
        (-(-hidden // _LINES) * -(-width // _COLUMNS), experts),
        (lowest, *places, tokens, _windows(rows, _DEPTH, _COLUMNS), totals),
        (sorting.k, hidden, width, transposed, add, prefetch, UNIT, _LINES, _COLUMNS, _DEPTH),
    )


def _all(lowest: Tensor, table: Table, *block: int) -> TensorDescriptor:
    shape, strides = [table.span // UNIT + 1, *lowest.shape], [UNIT, *lowest.stride()]
    return TensorDescriptor(lowest, shape, strides, [1, *block])


def _windows(rows: Tensor, lines: int, columns: int) -> TensorDescriptor:
    """Element [i, j] is row i + j, so a tile that starts at any j but 0 has fewer rows."""
    count, width = rows.shape
    return TensorDescriptor(rows, [count, lines, width], [width, width, 1], [1, lines, columns])
