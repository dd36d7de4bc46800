"""Multiplies each sorted row by its expert's matrix, for all experts in one launch.

    before = token @ first.T        after = weight * activation(before)
    output = the sum over the token's rows of after @ second.T

A program takes one tile of one expert's rows. Tokens are gathered as they are loaded, and the
activation works on the product while it is in registers. Backward needs only `before`.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from .activation import activate
from .options import TILE_ROWS, Activation, Sorting
from .rows import combine
from .streamed_product import can_stream, streamed_product
from .table import located
from .tiling import pieces_of, tiled, wrapped


@triton.jit
def _tile(tiles: tl.tensor, WIDTH: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tuple:
    """Neighbouring programs share their rows and their expert, which the cache then holds."""
    across: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    cell = tiles + 3 * (tl.program_id(0) // across)
    return tl.load(cell), tl.load(cell + 1), tl.load(cell + 2), tl.program_id(0) % across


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
    slot_of_row: tl.tensor,
    tiles: tl.tensor,
    matrices: tl.tensor,
    distances: tl.tensor,
    biases: tl.tensor,
    after: tl.tensor,
    before: tl.tensor,  # None keeps nothing for backward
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
    expert, start, end, nth = _tile(tiles, WIDTH, COLUMNS)
    if start == end:
        return
    parts: tl.constexpr = 2 if GATED else 1
    row = start + tl.arange(0, ROWS)
    slot = tl.load(slot_of_row + tl.minimum(row, end - 1))
    matrix = matrices + tl.multiple_of(tl.load(distances + expert), MULTIPLE)
    lane = tl.arange(0, parts * COLUMNS)  # the gate's columns, and then their partners
    source = wrapped(nth * COLUMNS + lane % COLUMNS, WIDTH, COLUMNS) + lane // COLUMNS * WIDTH
    token = tokens + (slot // K).to(tl.int64) * HIDDEN
    product = _multiply(token, matrix + source * COLUMN_STRIDE, HIDDEN, STRIDE, DEPTH)

    if biases is not None:
        product += tl.load(biases + expert * (parts * WIDTH) + source)[None, :]
    product = product.to(tokens.dtype.element_ty)  # as backward will see it
    if GATED:
        a, b = pieces_of(product, 2)
    else:
        a, b = product, product
    column = nth * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    line = row.to(tl.int64)[:, None]
    inside = (row < end)[:, None] & (column < WIDTH)
    if before is not None:
        tl.store(before + line * (parts * WIDTH) + column, a, mask=inside)
        if GATED:
            tl.store(before + line * (parts * WIDTH) + WIDTH + column, b, mask=inside)
    value, _, _ = activate(a.to(tl.float32), b.to(tl.float32), FUNCTION, GATED, CLAMP, OFFSET)
    weight = tl.load(weights + slot).to(tl.float32)[:, None]
    tl.store(after + line * WIDTH + column, value * weight, mask=inside)


@triton.jit
def _activated_backward_kernel(
    upstream: tl.tensor,
    weights: tl.tensor,
    slot_of_row: tl.tensor,
    tiles: tl.tensor,
    matrices: tl.tensor,
    distances: tl.tensor,
    before: tl.tensor,
    d_before: tl.tensor,
    d_weights: tl.tensor,  # [slots, tiles across], for the caller to sum
    after: tl.tensor,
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
    PIECE: tl.constexpr,
) -> None:
    expert, start, end, nth = _tile(tiles, WIDTH, COLUMNS)
    if start == end:
        return
    row, column = start + tl.arange(0, ROWS), nth * COLUMNS + tl.arange(0, COLUMNS)
    slot = tl.load(slot_of_row + tl.minimum(row, end - 1))
    matrix = matrices + tl.multiple_of(tl.load(distances + expert), MULTIPLE)
    token = upstream + (slot // K).to(tl.int64) * HIDDEN
    columns = matrix + wrapped(column, WIDTH, COLUMNS) * COLUMN_STRIDE
    d_after = _multiply(token, columns, HIDDEN, STRIDE, DEPTH).to(upstream.dtype.element_ty)

    line, weight = row.to(tl.int64)[:, None], tl.load(weights + slot).to(tl.float32)[:, None]
    pieces, d_weight = pieces_of(d_after, COLUMNS // PIECE), tl.zeros((ROWS,), tl.float32)
    for i in tl.static_range(COLUMNS // PIECE):
        own = nth * COLUMNS + i * PIECE + tl.arange(0, PIECE)[None, :]
        inside = (row < end)[:, None] & (own < WIDTH)
        place = line * (2 * WIDTH if GATED else WIDTH) + own
        a = tl.load(before + place, mask=inside, other=0.0).to(tl.float32)
        b = tl.load(before + place + WIDTH, mask=inside, other=0.0).to(tl.float32) if GATED else a
        value, along_a, along_b = activate(a, b, FUNCTION, GATED, CLAMP, OFFSET)
        tl.store(after + line * WIDTH + own, value * weight, mask=inside)
        tl.store(d_before + place, pieces[i] * weight * along_a, mask=inside)
        if GATED:
            tl.store(d_before + place + WIDTH, pieces[i] * weight * along_b, mask=inside)
        d_weight += tl.sum(pieces[i] * value, 1)  # past the edge, value is 0
    across: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    tl.store(d_weights + slot.to(tl.int64) * across + nth, d_weight, mask=row < end)


@triton.jit
def _product_kernel(
    rows: tl.tensor,
    tiles: tl.tensor,
    matrices: tl.tensor,
    distances: tl.tensor,
    products: tl.tensor,
    LENGTH: tl.constexpr,
    WIDTH: tl.constexpr,
    COLUMN_STRIDE: tl.constexpr,
    STRIDE: tl.constexpr,
    MULTIPLE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    expert, start, end, nth = _tile(tiles, WIDTH, COLUMNS)
    if start == end:
        return
    row, column = start + tl.arange(0, ROWS), nth * COLUMNS + tl.arange(0, COLUMNS)
    matrix = matrices + tl.multiple_of(tl.load(distances + expert), MULTIPLE)
    left = rows + tl.minimum(row, end - 1).to(tl.int64) * LENGTH
    columns = matrix + wrapped(column, WIDTH, COLUMNS) * COLUMN_STRIDE
    product = _multiply(left, columns, LENGTH, STRIDE, DEPTH)
    inside = (row < end)[:, None] & (column < WIDTH)[None, :]
    tl.store(products + row.to(tl.int64)[:, None] * WIDTH + column[None, :], product, mask=inside)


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
    launch, tiling = tiled(_activated_kernel, "activated", tokens)
    columns = tiling.columns // parts
    operands = tokens, weights, sorting.slot_of_row, sorting.tiles, matrix, table.distances
    sizes = weights.size(1), hidden, width, *matrix.stride(), table.multiple
    launch(
        _programs(sorting, width, columns),
        (*operands, biases, after, before),
        (*sizes, *activation, TILE_ROWS, columns, tiling.depth),
    )
    return after, before


def activated_product_backward(
    upstream: Tensor,
    weights: Tensor,
    sorting: Sorting,
    matrices: Sequence[Tensor],
    activation: Activation,
    before: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:
    """From the output's gradient and the second matrices: `d_before`, `d_weights` and `after`."""
    matrix, table = located(matrices)
    hidden, width = matrix.shape
    launch, tiling = tiled(_activated_backward_kernel, "activated_backward", upstream)
    d_before, after = torch.empty_like(before), before.new_empty(before.size(0), width)
    shares = weights.new_zeros(*weights.shape, -(-width // tiling.columns), dtype=torch.float32)
    operands = upstream, weights, sorting.slot_of_row, sorting.tiles, matrix, table.distances
    sizes = weights.size(1), hidden, width, *matrix.stride()[::-1], table.multiple
    launch(
        _programs(sorting, width, tiling.columns),
        (*operands, before, d_before, shares, after),
        (*sizes, *activation, TILE_ROWS, tiling.columns, tiling.depth, tiling.piece),
    )
    return d_before, shares.sum(-1), after


def combined_product(
    rows: Tensor, sorting: Sorting, matrices: Sequence[Tensor], transposed: bool
) -> Tensor:
    """For each token, the sum over its rows of row @ matrix, or of row @ matrix.T."""
    (matrix, table), step = located(matrices), 1 if transposed else -1
    width, length = matrix.shape[::step]
    products = rows.new_empty(rows.size(0), width)
    if can_stream(rows, matrix, table):
        streamed_product(rows, sorting, matrix, table, transposed, products)
    else:
        launch, tiling = tiled(_product_kernel, "combined", rows)
        sizes = length, width, *matrix.stride()[::step], table.multiple
        launch(
            _programs(sorting, width, tiling.columns),
            (rows, sorting.tiles, matrix, table.distances, products),
            (*sizes, TILE_ROWS, tiling.columns, tiling.depth),
        )
    return combine(products, sorting.row_of_slot)


def _programs(sorting: Sorting, width: int, columns: int) -> int:
    assert sorting.tiles is not None
    return sorting.tiles.size(0) * -(-width // columns)
