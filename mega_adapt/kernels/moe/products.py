"""Multiplies each sorted row by its expert's matrix, for all experts in one launch.

    before = token @ first.T        after = weight * activation(before)
    output = the sum over the token's rows of after @ second.T

A program takes one tile of one expert's rows. Tokens are gathered as they are loaded, and the first
product activates its result while that is in registers. Backward needs only `before`.
"""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from ..activation.options import Activation
from . import hopper
from .activation import lanes_of, store_activated
from .options import TILE_ROWS, Sorting
from .table import located
from .tiling import tile_of, tiled, token_of, wrapped


@triton.jit
def _multiply(
    rows: tl.tensor,
    columns: tl.tensor,
    LENGTH: tl.constexpr,
    STRIDE: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tl.tensor:
    """Both are addresses of vectors of that length. The columns' elements are STRIDE apart."""
    along = tl.arange(0, DEPTH)
    left, right = rows[:, None] + along[None, :], columns[None, :] + along[:, None] * STRIDE
    total = tl.zeros((rows.shape[0], columns.shape[0]), tl.float32)
    for done in range(0, LENGTH, DEPTH):
        if LENGTH % DEPTH == 0:
            a, b = tl.load(left), tl.load(right)
        else:
            a = tl.load(left, mask=along[None, :] < LENGTH - done, other=0.0)
            b = tl.load(right, mask=along[:, None] < LENGTH - done, other=0.0)
        total = tl.dot(a, b, total, input_precision="ieee")
        left += DEPTH
        right += DEPTH * STRIDE
    return total


@triton.jit
def _activated_kernel(
    tokens: tl.tensor,
    weights: tl.tensor,
    biases: tl.tensor,
    after: tl.tensor,
    before: tl.tensor,
    slot_of_row: tl.tensor,
    tiles: tl.tensor,
    distances: tl.tensor,
    matrices: tl.tensor,
    K: tl.constexpr,
    HIDDEN: tl.constexpr,
    WIDTH: tl.constexpr,
    COLUMN_STRIDE: tl.constexpr,
    STRIDE: tl.constexpr,
    MULTIPLE: tl.constexpr,
    FUNCTION: tl.constexpr,
    GATED: tl.constexpr,
    CLAMP: tl.constexpr,
    OFFSET: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    cell, first_column = tile_of(tiles, tl.program_id(0), WIDTH, COLUMNS)
    start, end = tl.load(cell + 1), tl.load(cell + 2)
    if start == end:
        return
    token = token_of(slot_of_row, tl.minimum(start + tl.arange(0, ROWS), end - 1), K)
    matrix = matrices + tl.multiple_of(tl.load(distances + tl.load(cell)), MULTIPLE)
    columns = matrix + lanes_of(first_column, WIDTH, COLUMNS, 2 if GATED else 1) * COLUMN_STRIDE
    total = _multiply(tokens + token.to(tl.int64) * HIDDEN, columns, HIDDEN, STRIDE, DEPTH)
    store_activated(
        total, cell, first_column, weights, slot_of_row, biases, after, before,
        WIDTH, COLUMNS, FUNCTION, GATED, CLAMP, OFFSET,
    )  # fmt: skip


@triton.jit
def _product_kernel(
    source: tl.tensor,  # tokens with K slots each; rows if K is None
    slot_of_row: tl.tensor,
    tiles: tl.tensor,
    matrices: tl.tensor,
    distances: tl.tensor,
    products: tl.tensor,
    K: tl.constexpr,
    LENGTH: tl.constexpr,
    WIDTH: tl.constexpr,
    COLUMN_STRIDE: tl.constexpr,
    STRIDE: tl.constexpr,
    MULTIPLE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    cell, first_column = tile_of(tiles, tl.program_id(0), WIDTH, COLUMNS)
    start, end = tl.load(cell + 1), tl.load(cell + 2)
    if start == end:
        return
    row, column = start + tl.arange(0, ROWS), first_column + tl.arange(0, COLUMNS)
    matrix = matrices + tl.multiple_of(tl.load(distances + tl.load(cell)), MULTIPLE)
    line = tl.minimum(row, end - 1)
    if K is not None:
        line = token_of(slot_of_row, line, K)
    left = source + line.to(tl.int64) * LENGTH
    columns = matrix + wrapped(column, WIDTH, COLUMNS) * COLUMN_STRIDE
    total = _multiply(left, columns, LENGTH, STRIDE, DEPTH)
    inside = (row < end)[:, None] & (column < WIDTH)[None, :]
    tl.store(products + row.to(tl.int64)[:, None] * WIDTH + column[None, :], total, mask=inside)


def activated_product(
    tokens: Tensor,
    weights: Tensor,
    sorting: Sorting,
    matrices: Sequence[Tensor],
    biases: Tensor | None,
    activation: Activation,
    keep_input: bool,
) -> tuple[Tensor, Tensor | None]:
    """`after`, and `before` if it is asked for."""
    (matrix, table), parts = located(matrices), 1 + activation.gated
    width, hidden = matrix.size(0) // parts, matrix.size(1)
    count = sorting.slot_of_row.size(0)
    after = tokens.new_empty(count, width)
    before = tokens.new_empty(count, parts * width) if keep_input else None
    tensors = tokens, weights, biases, after, before
    if hopper.serves(tokens, matrix, table):
        hopper.activated_product(tensors, sorting, matrix, table, activation)
    else:
        launch, tiling = tiled(_activated_kernel, tokens)
        columns = tiling.columns // parts
        sizes = sorting.k, hidden, width, *matrix.stride(), table.multiple
        launch(
            _programs(sorting, width, columns),
            (*tensors, sorting.slot_of_row, sorting.tiles, table.distances, matrix),
            (*sizes, *activation, TILE_ROWS, columns, tiling.depth),
        )
    return after, before


def product(rows: Tensor, sorting: Sorting, matrices: Sequence[Tensor], transposed: bool) -> Tensor:
    """Each row @ its matrix, or @ its matrix.T. Rows past the last expert's are not written."""
    return _product(rows, None, sorting, matrices, transposed)


def gathered_product(tokens: Tensor, sorting: Sorting, matrices: Sequence[Tensor]) -> Tensor:
    """For each row, its token @ its matrix."""
    return _product(tokens, sorting.k, sorting, matrices, False)


def _product(
    source: Tensor, k: int | None, sorting: Sorting, matrices: Sequence[Tensor], transposed: bool
) -> Tensor:
    (matrix, table), step = located(matrices), 1 if transposed else -1
    if hopper.serves(source, matrix, table):
        return hopper.product(source, k, sorting, matrix, table, transposed)
    width, length = matrix.shape[::step]
    products = source.new_empty(sorting.slot_of_row.size(0), width)
    launch, tiling = tiled(_product_kernel, source)
    sizes = k, length, width, *matrix.stride()[::step], table.multiple
    launch(
        _programs(sorting, width, tiling.columns),
        (source, sorting.slot_of_row, sorting.tiles, matrix, table.distances, products),
        (*sizes, TILE_ROWS, tiling.columns, tiling.depth),
    )
    return products


def _programs(sorting: Sorting, width: int, columns: int) -> int:
    assert sorting.tiles is not None
    return sorting.tiles.size(0) * -(-width // columns)
