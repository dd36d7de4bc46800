"""Each expert's total (+)= its tokens.T @ its rows, for all experts in one launch.

A program sums all of an expert's rows for one tile of the total, so nothing else writes there. It
gathers the tokens as it goes, which costs less than copying them, but only on the tile's shorter
side. So for a total that is the other way round, it transposes the finished tile.
"""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from . import hopper
from .options import Sorting
from .table import located
from .tiling import pieces_of, tiled, token_of, wrapped

_LINES, _PIECE = 128, 64


@triton.jit
def _weight_gradients_kernel(
    tokens: tl.tensor,
    rows: tl.tensor,
    slot_of_row: tl.tensor,
    offsets: tl.tensor,
    totals: tl.tensor,
    distances: tl.tensor,
    K: tl.constexpr,
    HIDDEN: tl.constexpr,
    WIDTH: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    ADD: tl.constexpr,
    MULTIPLE: tl.constexpr,
    LINES: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    PIECE: tl.constexpr,
) -> None:
    expert = tl.program_id(1)
    start, end = tl.load(offsets + expert), tl.load(offsets + expert + 1)
    distance = tl.multiple_of(tl.load(distances + expert), MULTIPLE)
    if (distance < 0) | ((start == end) & ADD):
        return
    across: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    line = tl.program_id(0) // across * LINES + tl.arange(0, LINES)
    first_column = tl.program_id(0) % across * COLUMNS
    tokens += wrapped(line, HIDDEN, LINES)[:, None]
    rows += wrapped(first_column + tl.arange(0, COLUMNS), WIDTH, COLUMNS)[None, :]

    gradient = tl.zeros((LINES, COLUMNS), tl.float32)
    for first in range(start, end, DEPTH):
        row = first + tl.arange(0, DEPTH)
        token = token_of(slot_of_row, tl.minimum(row, end - 1), K)
        a = tl.load(
            tokens + token[None, :].to(tl.int64) * HIDDEN, mask=row[None, :] < end, other=0.0
        )
        b = tl.load(rows + row[:, None].to(tl.int64) * WIDTH, mask=row[:, None] < end, other=0.0)
        gradient = tl.dot(a, b, gradient, input_precision="ieee")

    pieces = pieces_of(gradient, COLUMNS // PIECE)
    for i in tl.static_range(COLUMNS // PIECE):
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
    totals: Sequence[Tensor | None],
    add: bool,
) -> None:
    """The totals are contiguous and of one type. An expert with None is skipped."""
    lowest, table = located(totals)
    if hopper.serves(rows, lowest, table):
        return hopper.weight_gradients(tokens, rows, sorting, lowest, table, transposed, add)
    hidden, width = tokens.size(1), rows.size(1)
    launch, tiling = tiled(_weight_gradients_kernel, rows, is_indirect=True)
    columns = min(tiling.columns, max(1 << (width - 1).bit_length(), 16))
    sizes = sorting.k, hidden, width, transposed, add, table.multiple
    launch(
        (-(-hidden // _LINES) * -(-width // columns), len(totals)),
        (tokens, rows, sorting.slot_of_row, sorting.offsets, lowest, table.distances),
        (*sizes, _LINES, columns, tiling.depth, min(_PIECE, columns)),
    )
