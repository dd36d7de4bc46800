"""Each expert's total (+)= left.T @ right over its rows, for all experts in one launch.

One side is sorted rows, and the other is tokens, gathered as they are loaded. A program sums all
of an expert's rows for one tile of the total, so nothing else writes there.
"""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from .options import Sorting
from .table import located
from .tiling import pieces_of, tiled, wrapped

_LINES = 128


@triton.jit
def _weight_gradients_kernel(
    left: tl.tensor,
    right: tl.tensor,
    slot_of_row: tl.tensor,
    offsets: tl.tensor,
    totals: tl.tensor,
    distances: tl.tensor,
    K: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    TOKENS_FIRST: tl.constexpr,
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
    left += wrapped(line, HEIGHT, LINES)[None, :]
    right += wrapped(first_column + tl.arange(0, COLUMNS), WIDTH, COLUMNS)[None, :]

    along = tl.arange(0, DEPTH)
    gradient = tl.zeros((LINES, COLUMNS), tl.float32)
    slot = tl.load(slot_of_row + start + along, mask=start + along < end, other=0)
    for first in range(start, end, DEPTH):
        row = first + along
        token, own = (slot // K).to(tl.int64)[:, None], row.to(tl.int64)[:, None]
        inside = (row < end)[:, None]
        a = tl.load(left + (token if TOKENS_FIRST else own) * HEIGHT, mask=inside, other=0.0)
        b = tl.load(right + (own if TOKENS_FIRST else token) * WIDTH, mask=inside, other=0.0)
        # A step early, or Triton would spend half of its stages on these.
        slot = tl.load(slot_of_row + row + DEPTH, mask=row + DEPTH < end, other=0)
        gradient = tl.dot(a.T, b, gradient, input_precision="ieee")

    pieces = pieces_of(gradient, COLUMNS // PIECE)
    for i in tl.static_range(COLUMNS // PIECE):
        column = first_column + i * PIECE + tl.arange(0, PIECE)[None, :]
        total = totals + distance + line[:, None] * WIDTH + column
        exists = (line < HEIGHT)[:, None] & (column < WIDTH)
        earlier = tl.load(total, mask=exists).to(tl.float32) if ADD else 0.0
        tl.store(total, earlier + pieces[i], mask=exists)


def weight_gradients(
    rows: Tensor,
    tokens: Tensor,
    sorting: Sorting,
    totals: Sequence[Tensor | None],
    tokens_first: bool,
    add: bool,
) -> None:
    """The totals are contiguous and of one type. An expert with None is skipped."""
    lowest, table = located(totals)
    height, width = lowest.shape
    launch, tiling = tiled(_weight_gradients_kernel, "weight_gradients", rows)
    columns = min(tiling.columns, max(1 << (width - 1).bit_length(), 16))
    sides = (tokens, rows) if tokens_first else (rows, tokens)
    sizes = sorting.row_of_slot.size(1), height, width
    tile = _LINES, columns, tiling.depth, min(tiling.piece, columns)
    launch(
        (-(-height // _LINES) * -(-width // columns), len(totals)),
        (*sides, sorting.slot_of_row, sorting.offsets, lowest, table.distances),
        (*sizes, tokens_first, add, table.multiple, *tile),
    )
