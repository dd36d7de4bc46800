"""The GEMMs and the weight gradients on Hopper, where TMA moves tiles.

TMA sees all experts' matrices as one tensor, whose first index is a distance in UNITs from
the lowest of them. It loads zeros from past a tensor's edges, and stores nothing there. It cannot
gather, so tokens come by plain loads.
"""

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from ..activation.options import Activation
from ..gemm.low_rank import LowRank, either, either_by_tma, either_gathered, steps_of
from ..gemm.main_loop import by_tma, gathered, main_loop
from ..gemm.tiles import pieces_of, wrapped
from ..hardware import is_hopper
from ..internals import triton_is_known
from ..launch import Launcher, Tensors
from ..persistent import programs
from .activation import store_activated
from .options import BLOCK_M, Sorting
from .table import UNIT, Table
from .tiling import indirect, tile_of, token_of

_WGRAD_BLOCK_M, _BLOCK_N, _BLOCK_K, _STAGES = 128, 256, 64, 4
_FEW_ROWS = 2048  # an expert, below which the total's traffic rivals the GEMM


@triton.jit
def _matrix_of(operand: tl.tuple, k: tl.tensor) -> tl.tuple:
    """The descriptor, the matrix's index and its first row or column; then an adapter's, if any."""
    matrices, matrix = operand[0], operand[1]
    if len(operand) > 3:
        matrix = tl.where(k >= operand[5], operand[4], matrix)
        matrices, k = either(matrices, operand[3], k, operand[5])
    return matrices, matrix, k


@triton.jit
def _both_parts(
    operand: tl.tuple, k: tl.tensor, end: tl.tensor, BLOCK_K: tl.constexpr
) -> tl.tensor:
    """The same rows of an expert's gate and of its partner."""
    matrices, matrix, k = _matrix_of(operand, k)
    tile = matrices.load([matrix, 0, operand[2], k])
    return tile.reshape(tile.numel // BLOCK_K, BLOCK_K)


@triton.jit
def _rows(operand: tl.tuple, k: tl.tensor, end: tl.tensor, BLOCK_K: tl.constexpr) -> tl.tensor:
    matrices, matrix, k = _matrix_of(operand, k)
    return matrices.load([matrix, operand[2], k]).reshape(matrices.block_shape[1], BLOCK_K)


@triton.jit
def _columns(operand: tl.tuple, k: tl.tensor, end: tl.tensor, BLOCK_K: tl.constexpr) -> tl.tensor:
    matrices, matrix, k = _matrix_of(operand, k)
    return matrices.load([matrix, k, operand[2]]).reshape(BLOCK_K, matrices.block_shape[2]).T


@triton.jit
def _hopper_activated_kernel(
    tokens: tl.tensor,
    weights: tl.tensor,
    biases: tl.tensor,
    postact: tl.tensor,
    preact: tl.tensor,
    slot_of_row: tl.tensor,
    tiles: tl.tensor,
    tiles_used: tl.tensor,
    distances: tl.tensor,
    matrices: tl.tensor_descriptor,
    low_rows: tl.tensor,  # None, with the next, adds no adapter's term
    factors: tl.tensor_descriptor,
    MAIN: tl.constexpr,
    END: tl.constexpr,
    TOPK: tl.constexpr,
    HIDDEN: tl.constexpr,
    WIDTH: tl.constexpr,
    FUNCTION: tl.constexpr,
    GATED: tl.constexpr,
    CLAMP: tl.constexpr,
    OFFSET: tl.constexpr,
    UNIT: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """A program takes tile after tile, and loads its next tile as it stores the last."""
    columns: tl.constexpr = 2 * BLOCK_N if GATED else BLOCK_N
    count = tl.load(tiles_used) * ((WIDTH + BLOCK_N - 1) // BLOCK_N)
    finished = tl.program_id(0) - tl.num_programs(0)  # or the next tile's loads would wait for it
    for work in tl.range(tl.program_id(0), count, tl.num_programs(0), flatten=True):
        cell, first_column = tile_of(tiles, work, WIDTH, BLOCK_N)
        row = tl.minimum(tl.load(cell + 1) + tl.arange(0, BLOCK_M), tl.load(cell + 2) - 1)
        matrix = (tl.load(distances + tl.load(cell)) // UNIT).to(tl.int32)
        token, b = token_of(slot_of_row, row, TOPK), (matrices, matrix, first_column)
        if factors is None:
            total = main_loop(
                gathered, (tokens, token), _both_parts, b, 0, END, BLOCK_M, columns, BLOCK_K
            )
        else:
            total = main_loop(
                either_gathered, (tokens, low_rows, MAIN, token, row, HIDDEN),
                _both_parts, (matrices, matrix, first_column, factors, tl.load(cell), MAIN),
                0, END, BLOCK_M, columns, BLOCK_K,
            )  # fmt: skip
        finished += tl.num_programs(0)
        cell, first_column = tile_of(tiles, finished, WIDTH, BLOCK_N)
        store_activated(
            total, cell, first_column, weights, slot_of_row, biases, postact, preact,
            WIDTH, BLOCK_N, FUNCTION, GATED, CLAMP, OFFSET,
        )  # fmt: skip


@triton.jit
def _hopper_grouped_gemm_kernel(
    tiles: tl.tensor,
    tiles_used: tl.tensor,
    distances: tl.tensor,
    slot_of_row: tl.tensor,
    source: tl.tensor,  # tokens with TOPK slots each; if TOPK is None, a descriptor of rows
    matrices: tl.tensor_descriptor,
    out: tl.tensor_descriptor,  # after BLOCK_M spare rows, as a store takes no negative index
    low_rows: tl.tensor,  # None, with the next, adds no adapter's term
    factors: tl.tensor_descriptor,
    MAIN: tl.constexpr,
    END: tl.constexpr,
    TOPK: tl.constexpr,
    LENGTH: tl.constexpr,
    WIDTH: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    UNIT: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """As above, a program takes tile after tile."""
    LOAD_B: tl.constexpr = _rows if TRANSPOSED else _columns
    count = tl.load(tiles_used) * ((WIDTH + BLOCK_N - 1) // BLOCK_N)
    finished = tl.program_id(0) - tl.num_programs(0)
    for work in tl.range(tl.program_id(0), count, tl.num_programs(0), flatten=True):
        cell, first_column = tile_of(tiles, work, WIDTH, BLOCK_N)
        start, end = tl.load(cell + 1), tl.load(cell + 2)
        matrix = (tl.load(distances + tl.load(cell)) // UNIT).to(tl.int32)
        if factors is None:
            b: tl.tuple = matrices, matrix, first_column
        else:
            b = matrices, matrix, first_column, factors, tl.load(cell), MAIN
        if TOPK is None and factors is None:
            total = main_loop(by_tma, (source, start), LOAD_B, b, 0, END, BLOCK_M, BLOCK_N, BLOCK_K)
        elif TOPK is None:
            a = source, low_rows, MAIN, start
            total = main_loop(either_by_tma, a, LOAD_B, b, 0, END, BLOCK_M, BLOCK_N, BLOCK_K)
        else:
            row = tl.minimum(start + tl.arange(0, BLOCK_M), end - 1)
            token = token_of(slot_of_row, row, TOPK)
            if factors is None:
                total = main_loop(
                    gathered, (source, token), LOAD_B, b, 0, END, BLOCK_M, BLOCK_N, BLOCK_K
                )
            else:
                total = main_loop(
                    either_gathered, (source, low_rows, MAIN, token, row, LENGTH),
                    LOAD_B, b, 0, END, BLOCK_M, BLOCK_N, BLOCK_K,
                )  # fmt: skip
            finished += tl.num_programs(0)
            cell, first_column = tile_of(tiles, finished, WIDTH, BLOCK_N)
            start, end = tl.load(cell + 1), tl.load(cell + 2)
        halves = pieces_of(total.to(out.dtype), 2)
        lacking = tl.maximum(start + BLOCK_M - end, 0)  # these rows fall off the window's end
        for i in tl.static_range(2):
            corner = [start + BLOCK_M - lacking, lacking, first_column + i * (BLOCK_N // 2)]
            out.store(corner, halves[i].reshape(1, BLOCK_M, BLOCK_N // 2))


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
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> tl.tuple:
    """Where each run of 128 numbers of a tile begins in its matrix, and whether it lies inside."""
    run = tl.arange(0, BLOCK_M * BLOCK_N // 128)
    line, column = top + run // (BLOCK_N // 128), left + run % (BLOCK_N // 128) * 128
    return line * WIDTH + column, (line < HEIGHT) & (column + 128 <= WIDTH)


@triton.jit
def _tokens(
    operand: tl.tuple, first: tl.tensor, end: tl.tensor, BLOCK_K: tl.constexpr
) -> tl.tensor:
    tokens, slot_of_row, ahead, _, _, _ = operand
    TOPK: tl.constexpr = operand[3]
    HIDDEN: tl.constexpr = operand[4]
    PREFETCH: tl.constexpr = operand[5]
    if PREFETCH:
        runs, inside, steps_left = ahead
        _prefetch_512_bytes(runs, inside & (steps_left == (end - first) // BLOCK_K))
    row = first + tl.minimum(end - first - BLOCK_K, 0) + tl.arange(0, BLOCK_K)[:, None]
    token = token_of(slot_of_row, tl.maximum(row, 0), TOPK)
    return tl.load(tokens + token.to(tl.int64) * HIDDEN, mask=row >= first, other=0.0).T


@triton.jit
def _window(
    operand: tl.tuple, first: tl.tensor, end: tl.tensor, BLOCK_K: tl.constexpr
) -> tl.tensor:
    """A last step begins with zeros, as it does in `_tokens`."""
    rows, column = operand
    tile = rows.load([first, tl.minimum(end - first - BLOCK_K, 0), column])
    return tile.reshape(BLOCK_K, rows.block_shape[2]).T


@triton.jit
def _hopper_weight_gradients_kernel(
    lowest: tl.tensor,
    offsets: tl.tensor,
    distances: tl.tensor,
    slot_of_row: tl.tensor,
    tokens: tl.tensor,
    rows: tl.tensor_descriptor,
    totals: tl.tensor_descriptor,
    TOPK: tl.constexpr,
    HIDDEN: tl.constexpr,
    WIDTH: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    ADD: tl.constexpr,
    PREFETCH: tl.constexpr,
    UNIT: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    expert = tl.program_id(1)
    start, end = tl.load(offsets + expert), tl.load(offsets + expert + 1)
    distance = tl.load(distances + expert)
    if (distance < 0) | ((start == end) & ADD):
        return
    across: tl.constexpr = (WIDTH + BLOCK_N - 1) // BLOCK_N
    line, column = tl.program_id(0) // across * BLOCK_M, tl.program_id(0) % across * BLOCK_N
    tokens += wrapped(line + tl.arange(0, BLOCK_M), HIDDEN, BLOCK_M)[None, :]
    if TRANSPOSED:
        top, left = column, line
        run, inside = _runs(top, left, WIDTH, HIDDEN, BLOCK_N, BLOCK_M)
    else:
        top, left = line, column
        run, inside = _runs(top, left, HIDDEN, WIDTH, BLOCK_M, BLOCK_N)
    # An eighth of the total a step, so that the operands never queue behind it for long.
    steps_left = tl.minimum(1 + tl.arange(0, run.shape[0]) % 8, (end - start) // BLOCK_K)

    ahead = lowest + distance + run, inside, steps_left
    gradient = main_loop(
        _tokens,
        (tokens, slot_of_row, ahead, TOPK, HIDDEN, PREFETCH),
        _window,
        (rows, column),
        start,
        end,
        BLOCK_M,
        BLOCK_N,
        BLOCK_K,
    )
    tile = gradient.to(lowest.dtype.element_ty)
    if TRANSPOSED:
        tile = tile.T
    place, tile = ((distance // UNIT).to(tl.int32), top, left), tile.reshape(totals.block_shape)
    if ADD:  # the cache does the adding, and only this program adds here: the sum is deterministic
        totals.atomic_add(place, tile)
    else:
        totals.store(place, tile)


_activated = Launcher(_hopper_activated_kernel, num_warps=8, num_stages=_STAGES)
_grouped_gemm = Launcher(_hopper_grouped_gemm_kernel, num_warps=8, num_stages=_STAGES)
_weight_gradients = Launcher(
    _hopper_weight_gradients_kernel, num_warps=8, num_stages=indirect(_STAGES)
)


def serves(rows: Tensor, matrix: Tensor, table: Table) -> bool:
    aligned = table.multiple == UNIT and not matrix.data_ptr() % 16
    fits = rows.numel() > 0 and rows.itemsize == 2 and table.span < 2**31 * UNIT - UNIT
    dense = matrix.is_contiguous() and not matrix.size(0) % 16 and not matrix.size(1) % 16
    return aligned and fits and dense and is_hopper(rows.get_device()) and triton_is_known()


def gemm_and_activation(
    tensors: Tensors,
    sorting: Sorting,
    lowest: Tensor,
    table: Table,
    activation: Activation,
    term: LowRank | None = None,
) -> None:
    """`tensors` are the kernel's first five."""
    parts = 1 + activation.gated
    width, hidden, columns = lowest.size(0) // parts, lowest.size(1), _BLOCK_N // parts
    matrices = _all(lowest.view(parts, width, hidden), table, parts, columns, _BLOCK_K)
    places = sorting.slot_of_row, sorting.tiles, sorting.tiles_used, table.distances
    adapter: Tensors = None, None
    if term is not None:
        adapter = term.rows, _like(matrices, term.factors.unflatten(1, (parts, width)))
    sizes = *steps_of(hidden, term, _BLOCK_K), sorting.k, hidden, width
    _activated(
        programs(lowest.get_device()),
        (*tensors, *places, matrices, *adapter),
        (*sizes, *activation, UNIT, BLOCK_M, columns, _BLOCK_K),
    )


def grouped_gemm(
    source: Tensor,
    topk: int | None,
    sorting: Sorting,
    lowest: Tensor,
    table: Table,
    transposed: bool,
    term: LowRank | None = None,
) -> Tensor:
    length, width = source.size(1), lowest.size(0 if transposed else 1)
    out = source.new_empty(BLOCK_M + sorting.slot_of_row.size(0), width)
    left = source if topk else TensorDescriptor.from_tensor(source, [BLOCK_M, _BLOCK_K])
    right = _all(lowest, table, *((_BLOCK_N, _BLOCK_K) if transposed else (_BLOCK_K, _BLOCK_N)))
    places = sorting.tiles, sorting.tiles_used, table.distances, sorting.slot_of_row
    adapter: Tensors = None, None
    if term is not None:
        factors = term.factors if transposed else term.factors.mT
        adapter = term.rows if topk else _like(left, term.rows), _like(right, factors)
    sizes = *steps_of(length, term, _BLOCK_K), topk, length, width
    _grouped_gemm(
        programs(source.get_device()),
        (*places, left, right, _windows(out, BLOCK_M, _BLOCK_N // 2), *adapter),
        (*sizes, transposed, UNIT, BLOCK_M, _BLOCK_N, _BLOCK_K),
    )
    return out[BLOCK_M:]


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
    totals = _all(
        lowest, table, *((_BLOCK_N, _WGRAD_BLOCK_M) if transposed else (_WGRAD_BLOCK_M, _BLOCK_N))
    )
    places = sorting.offsets, table.distances, sorting.slot_of_row
    _weight_gradients(
        (-(-hidden // _WGRAD_BLOCK_M) * -(-width // _BLOCK_N), experts),
        (lowest, *places, tokens, _windows(rows, _BLOCK_K, _BLOCK_N), totals),
        (
            sorting.k,
            hidden,
            width,
            transposed,
            add,
            prefetch,
            UNIT,
            _WGRAD_BLOCK_M,
            _BLOCK_N,
            _BLOCK_K,
        ),
    )


def _all(lowest: Tensor, table: Table, *block: int) -> TensorDescriptor:
    shape, strides = [table.span // UNIT + 1, *lowest.shape], [UNIT, *lowest.stride()]
    return TensorDescriptor(lowest, shape, strides, [1, *block])


def _like(other: TensorDescriptor, tensor: Tensor) -> TensorDescriptor:
    return TensorDescriptor.from_tensor(tensor.contiguous(), other.block_shape)


def _windows(rows: Tensor, lines: int, columns: int) -> TensorDescriptor:
    """Element [i, j] is row i + j, so a tile that starts at any j but 0 has fewer rows."""
    count, width = rows.shape
    return TensorDescriptor(rows, [count, lines, width], [width, width, 1], [1, lines, columns])
