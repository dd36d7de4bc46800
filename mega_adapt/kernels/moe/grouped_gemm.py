"""Multiplies each sorted row by its expert's matrix, for all experts in one launch.

    preact = token @ first.T        postact = weight * activation(preact)
    output = the sum over the token's rows of postact @ second.T

A program takes one tile of one expert's rows. Tokens are gathered as they are loaded, and the first
GEMM activates its result while that is in registers. Backward needs only `preact`.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from ..activation.options import Activation
from ..gemm.low_rank import LowRank, added
from ..gemm.main_loop import gathered, main_loop, strided
from ..gemm.tiles import wrapped
from . import hopper
from .activation import lanes_of, store_activated
from .options import BLOCK_M, Matrices, Sorting
from .table import located
from .tiling import is_narrow, tile_of, tiled, token_of


@triton.jit
def _activated_kernel(
    tokens: tl.tensor,
    weights: tl.tensor,
    biases: tl.tensor,
    postact: tl.tensor,
    preact: tl.tensor,
    slot_of_row: tl.tensor,
    tiles: tl.tensor,
    distances: tl.tensor,
    matrices: tl.tensor,
    low_rows: tl.tensor,  # None, with the next, adds no adapter's term
    factors: tl.tensor,
    RANK: tl.constexpr,
    EXPERT_STEP: tl.constexpr,
    COLUMN_STEP: tl.constexpr,
    RANK_STEP: tl.constexpr,
    TOPK: tl.constexpr,
    HIDDEN: tl.constexpr,
    WIDTH: tl.constexpr,
    COLUMN_STRIDE: tl.constexpr,
    STRIDE: tl.constexpr,
    MULTIPLE: tl.constexpr,
    FUNCTION: tl.constexpr,
    GATED: tl.constexpr,
    CLAMP: tl.constexpr,
    OFFSET: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    cell, first_column = tile_of(tiles, tl.program_id(0), WIDTH, BLOCK_N)
    start, end = tl.load(cell + 1), tl.load(cell + 2)
    if start == end:
        return
    row = tl.minimum(start + tl.arange(0, BLOCK_M), end - 1)
    token = token_of(slot_of_row, row, TOPK)
    matrix = matrices + tl.multiple_of(tl.load(distances + tl.load(cell)), MULTIPLE)
    lanes = lanes_of(first_column, WIDTH, BLOCK_N, 2 if GATED else 1)
    columns = matrix + lanes * COLUMN_STRIDE
    total = main_loop(
        gathered,
        (tokens, token),
        strided,
        (columns, STRIDE),
        0,
        HIDDEN,
        BLOCK_M,
        columns.shape[0],
        BLOCK_K,
    )
    if factors is not None:
        own = factors + tl.load(cell) * EXPERT_STEP + lanes * COLUMN_STEP
        total = added(total, low_rows + row.to(tl.int64) * RANK, own, RANK, RANK_STEP)
    store_activated(
        total, cell, first_column, weights, slot_of_row, biases, postact, preact,
        WIDTH, BLOCK_N, FUNCTION, GATED, CLAMP, OFFSET,
    )  # fmt: skip


@triton.jit
def _grouped_gemm_kernel(
    source: tl.tensor,  # tokens with TOPK slots each; rows if TOPK is None
    slot_of_row: tl.tensor,
    tiles: tl.tensor,
    matrices: tl.tensor,
    distances: tl.tensor,
    out: tl.tensor,
    low_rows: tl.tensor,  # None, with the next, adds no adapter's term
    factors: tl.tensor,
    RANK: tl.constexpr,
    EXPERT_STEP: tl.constexpr,
    COLUMN_STEP: tl.constexpr,
    RANK_STEP: tl.constexpr,
    TOPK: tl.constexpr,
    LENGTH: tl.constexpr,
    WIDTH: tl.constexpr,
    COLUMN_STRIDE: tl.constexpr,
    STRIDE: tl.constexpr,
    MULTIPLE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    cell, first_column = tile_of(tiles, tl.program_id(0), WIDTH, BLOCK_N)
    start, end = tl.load(cell + 1), tl.load(cell + 2)
    if start == end:
        return
    row, column = start + tl.arange(0, BLOCK_M), first_column + tl.arange(0, BLOCK_N)
    matrix = matrices + tl.multiple_of(tl.load(distances + tl.load(cell)), MULTIPLE)
    line = tl.minimum(row, end - 1)
    if TOPK is not None:
        line = token_of(slot_of_row, line, TOPK)
    columns = matrix + wrapped(column, WIDTH, BLOCK_N) * COLUMN_STRIDE
    total = main_loop(
        gathered, (source, line), strided, (columns, STRIDE), 0, LENGTH, BLOCK_M, BLOCK_N, BLOCK_K
    )
    if factors is not None:
        own = factors + tl.load(cell) * EXPERT_STEP + wrapped(column, WIDTH, BLOCK_N) * COLUMN_STEP
        present = low_rows + tl.minimum(row, end - 1).to(tl.int64) * RANK
        total = added(total, present, own, RANK, RANK_STEP)
    inside = (row < end)[:, None] & (column < WIDTH)[None, :]
    tl.store(out + row.to(tl.int64)[:, None] * WIDTH + column[None, :], total, mask=inside)


def gemm_and_activation(
    tokens: Tensor,
    weights: Tensor,
    sorting: Sorting,
    matrices: Matrices,
    biases: Tensor | None,
    activation: Activation,
    keep_preact: bool,
    term: LowRank | None = None,
) -> tuple[Tensor, Tensor | None]:
    """`postact`, and `preact` if it is asked for."""
    (matrix, table), parts = located(matrices), 1 + activation.gated
    width, hidden = matrix.size(0) // parts, matrix.size(1)
    count = sorting.slot_of_row.size(0)
    postact = tokens.new_empty(count, width)
    preact = tokens.new_empty(count, parts * width) if keep_preact else None
    tensors = tokens, weights, biases, postact, preact
    if hopper.serves(tokens, matrix, table):
        hopper.gemm_and_activation(tensors, sorting, matrix, table, activation, term)
    else:
        launch, tiling = tiled(_activated_kernel, tokens, 2 * parts * max(width, 16))
        columns = tiling.block_n // parts
        operands, steps = _arguments_of(term)
        sizes = *steps, sorting.k, hidden, width, *matrix.stride(), table.multiple
        launch(
            _programs(sorting, width, columns),
            (*tensors, sorting.slot_of_row, sorting.tiles, table.distances, matrix, *operands),
            (*sizes, *activation, BLOCK_M, columns, tiling.block_k),
        )
    return postact, preact


def grouped_gemm(
    rows: Tensor,
    sorting: Sorting,
    matrices: Matrices,
    transposed: bool,
    term: LowRank | None = None,
) -> Tensor:
    """Each row @ its matrix, or @ its matrix.T. Rows past the last expert's are not written."""
    return _grouped_gemm(rows, None, sorting, matrices, transposed, term)


def gathered_gemm(
    tokens: Tensor,
    sorting: Sorting,
    matrices: Matrices,
    transposed: bool = False,
    term: LowRank | None = None,
) -> Tensor:
    """The same for each row's token."""
    return _grouped_gemm(tokens, sorting.k, sorting, matrices, transposed, term)


def _grouped_gemm(
    source: Tensor,
    topk: int | None,
    sorting: Sorting,
    matrices: Matrices,
    transposed: bool,
    term: LowRank | None,
) -> Tensor:
    (matrix, table), step = located(matrices), 1 if transposed else -1
    width, length = matrix.shape[::step]
    if not is_narrow(width, length) and hopper.serves(source, matrix, table):
        return hopper.grouped_gemm(source, topk, sorting, matrix, table, transposed, term)
    out = source.new_empty(sorting.slot_of_row.size(0), width)
    launch, tiling = tiled(_grouped_gemm_kernel, source, width)
    operands, steps = _arguments_of(term)
    sizes = *steps, topk, length, width, *matrix.stride()[::step], table.multiple
    launch(
        _programs(sorting, width, tiling.block_n),
        (source, sorting.slot_of_row, sorting.tiles, matrix, table.distances, out, *operands),
        (*sizes, BLOCK_M, tiling.block_n, tiling.block_k),
    )
    return out


def _arguments_of(term: LowRank | None) -> tuple[tuple[Any, ...], tuple[int, ...]]:
    if term is None:
        return (None, None), (0, 0, 0, 0)
    return term, (term.rows.size(1), *term.factors.stride())


def _programs(sorting: Sorting, width: int, columns: int) -> int:
    assert sorting.tiles is not None
    return sorting.tiles.size(0) * -(-width // columns)
