"""Each expert's total (+)= its tokens.T @ its rows, for all experts in one launch.

A program sums all of an expert's rows for one tile of the total, so nothing else writes there. It
gathers the tokens as it goes, which costs less than copying them, but only on the tile's shorter
side. So for a total that is the other way round, it transposes the finished tile.
"""

import triton
import triton.language as tl
from torch import Tensor

from ..gemm.main_loop import main_loop
from ..gemm.tiles import pieces_of, wrapped
from . import hopper
from .options import Matrices, Sorting
from .table import located
from .tiling import is_narrow, tiled, token_of

_WGRAD_BLOCK_M, _PIECE = 128, 64


@triton.jit
def _columns(operand: tl.tuple, k: tl.tensor, end: tl.tensor, BLOCK_K: tl.constexpr) -> tl.tensor:
    """Addresses in a first row, and the rows' width. With slots and TOPK, of the rows' tokens."""
    row = k + tl.arange(0, BLOCK_K)
    line = row
    if len(operand) > 2:
        line = token_of(operand[2], tl.minimum(row, end - 1), operand[3])
    columns, width = operand[0], operand[1]
    return tl.load(columns + line[None, :].to(tl.int64) * width, mask=row[None, :] < end, other=0.0)


@triton.jit
def _weight_gradients_kernel(
    tokens: tl.tensor,
    rows: tl.tensor,
    slot_of_row: tl.tensor,
    offsets: tl.tensor,
    totals: tl.tensor,
    distances: tl.tensor,
    TOPK: tl.constexpr,
    HIDDEN: tl.constexpr,
    WIDTH: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    ADD: tl.constexpr,
    MULTIPLE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PIECE: tl.constexpr,
) -> None:
    expert = tl.program_id(1)
    start, end = tl.load(offsets + expert), tl.load(offsets + expert + 1)
    distance = tl.multiple_of(tl.load(distances + expert), MULTIPLE)
    if (distance < 0) | ((start == end) & ADD):
        return
    across: tl.constexpr = (WIDTH + BLOCK_N - 1) // BLOCK_N
    line = tl.program_id(0) // across * BLOCK_M + tl.arange(0, BLOCK_M)
    first_column = tl.program_id(0) % across * BLOCK_N
    tokens += wrapped(line, HIDDEN, BLOCK_M)[:, None]
    rows += wrapped(first_column + tl.arange(0, BLOCK_N), WIDTH, BLOCK_N)[:, None]

    gradient = main_loop(
        _columns,
        (tokens, HIDDEN, slot_of_row, TOPK),
        _columns,
        (rows, WIDTH),
        start,
        end,
        BLOCK_M,
        BLOCK_N,
        BLOCK_K,
    )
    pieces = pieces_of(gradient, BLOCK_N // PIECE)
    for i in tl.static_range(BLOCK_N // PIECE):
        column = first_column + i * PIECE + tl.arange(0, PIECE)[None, :]
        place = column * HIDDEN + line[:, None] if TRANSPOSED else line[:, None] * WIDTH + column
        total = totals + distance + place
        exists = (line < HIDDEN)[:, None] & (column < WIDTH)
        earlier = tl.load(total, mask=exists).to(tl.float32) if ADD else 0.0
        tl.store(total, earlier + pieces[i], mask=exists)


def weight_gradients(
    tokens: Tensor,
    rows: Tensor,
    sorting: Sorting,
    transposed: bool,
    totals: Matrices,
    add: bool,
) -> None:
    """The totals are contiguous and of one type. An expert with None is skipped."""
    lowest, table = located(totals)
    hidden, width = tokens.size(1), rows.size(1)
    if not is_narrow(width, hidden) and hopper.serves(rows, lowest, table):
        return hopper.weight_gradients(tokens, rows, sorting, lowest, table, transposed, add)
    launch, tiling = tiled(_weight_gradients_kernel, rows, width, is_indirect=True)
    columns = tiling.block_n
    sizes = sorting.k, hidden, width, transposed, add, table.multiple
    launch(
        (-(-hidden // _WGRAD_BLOCK_M) * -(-width // columns), len(totals)),
        (tokens, rows, sorting.slot_of_row, sorting.offsets, lowest, table.distances),
        (*sizes, _WGRAD_BLOCK_M, columns, tiling.block_k, min(_PIECE, columns)),
    )
