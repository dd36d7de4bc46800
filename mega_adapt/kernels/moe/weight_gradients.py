"""Each expert's total (+)= left.T @ right over its rows, for all experts in one launch.

A program sums all of an expert's rows for one tile of the total, so nothing else writes there. Both
sides are sorted rows: gathering tokens inside this loop stalls it for longer than a copy takes.
"""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from . import hopper
from .options import Sorting
from .table import located
from .tiling import pieces_of, tiled, wrapped

_LINES, _PIECE = 128, 64


@triton.jit
def _weight_gradients_kernel(
    left: tl.tensor,
    right: tl.tensor,
    offsets: tl.tensor,
    totals: tl.tensor,
    distances: tl.tensor,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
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

    gradient = tl.zeros((LINES, COLUMNS), tl.float32)
    for first in range(start, end, DEPTH):
        row = first + tl.arange(0, DEPTH)[:, None]
        a = tl.load(left + row.to(tl.int64) * HEIGHT, mask=row < end, other=0.0)
        b = tl.load(right + row.to(tl.int64) * WIDTH, mask=row < end, other=0.0)
        gradient = tl.dot(a.T, b, gradient, input_precision="ieee")

    pieces = pieces_of(gradient, COLUMNS // PIECE)
    for i in tl.static_range(COLUMNS // PIECE):
        column = first_column + i * PIECE + tl.arange(0, PIECE)[None, :]
        total = totals + distance + line[:, None] * WIDTH + column
        exists = (line < HEIGHT)[:, None] & (column < WIDTH)
        earlier = tl.load(total, mask=exists).to(tl.float32) if ADD else 0.0
        tl.store(total, earlier + pieces[i], mask=exists)


def weight_gradients(
    left: Tensor, right: Tensor, sorting: Sorting, totals: Sequence[Tensor | None], add: bool
) -> None:
    """The totals are contiguous and of one type. An expert with None is skipped."""
    lowest, table = located(totals)
    if hopper.serves(left, lowest, table):
        return hopper.weight_gradients(left, right, sorting, lowest, table, add)
    height, width = lowest.shape
    launch, tiling = tiled(_weight_gradients_kernel, left)
    columns = min(tiling.columns, max(1 << (width - 1).bit_length(), 16))
    launch(
        (-(-height // _LINES) * -(-width // columns), len(totals)),
        (left, right, sorting.offsets, lowest, table.distances),
        (height, width, add, table.multiple, _LINES, columns, tiling.depth, min(_PIECE, columns)),
    )
