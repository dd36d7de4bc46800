"""Copies each token to its rows, and sums each token's rows. Each token and row moves once."""

import triton
import triton.language as tl
from torch import Tensor

from ..launch import Launcher

_BLOCK = 1024


@triton.jit
def _block(
    count: tl.tensor, WIDTH: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tuple:
    """This program's tokens and columns, and which of them exist."""
    across: tl.constexpr = (WIDTH + BLOCK_N - 1) // BLOCK_N
    lines: tl.constexpr = BLOCK // BLOCK_N
    line = (tl.program_id(0) // across).to(tl.int64) * lines + tl.arange(0, lines)[:, None]
    column = tl.program_id(0) % across * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    return line, column, (line < count) & (column < WIDTH)


@triton.jit
def _gather_rows_kernel(
    tokens: tl.tensor,
    slot_of_row: tl.tensor,
    row_of_slot: tl.tensor,
    rows: tl.tensor,
    row_count: tl.tensor,
    count: tl.tensor,
    TOPK: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token, column, inside = _block(count, WIDTH, BLOCK_N, BLOCK)
    values = tl.load(tokens + token * WIDTH + column, mask=inside)
    for j in tl.static_range(TOPK):
        slot = token * TOPK + j
        row = tl.load(row_of_slot + slot, mask=token < count, other=-1).to(tl.int64)
        tl.store(rows + row * WIDTH + column, values, mask=inside & (row >= 0) & (row < row_count))
        # The row with this slot's number may be one that no slot fills.
        unused = tl.load(slot_of_row + slot, mask=slot < row_count, other=0) < 0
        tl.store(rows + slot * WIDTH + column, 0.0, mask=inside & unused)


@triton.jit
def _combine_rows_kernel(
    rows: tl.tensor,
    row_of_slot: tl.tensor,
    tokens: tl.tensor,
    count: tl.tensor,
    TOPK: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token, column, inside = _block(count, WIDTH, BLOCK_N, BLOCK)
    total = tl.zeros(inside.shape, tl.float32)
    for j in tl.static_range(TOPK):
        row = tl.load(row_of_slot + token * TOPK + j, mask=token < count, other=-1).to(tl.int64)
        values = tl.load(rows + row * WIDTH + column, mask=inside & (row >= 0), other=0.0)
        total += values.to(tl.float32)
    tl.store(tokens + token * WIDTH + column, total, mask=inside)


_gather = Launcher(_gather_rows_kernel, num_warps=4)
_combine = Launcher(_combine_rows_kernel, num_warps=4)


def gather(tokens: Tensor, slot_of_row: Tensor, row_of_slot: Tensor) -> Tensor:
    rows = tokens.new_empty(slot_of_row.size(0), tokens.size(1))
    programs, sizes = _blocks(row_of_slot, tokens.size(1))
    _gather(programs, (tokens.contiguous(), slot_of_row, row_of_slot, rows), (rows.size(0), *sizes))
    return rows


def combine(rows: Tensor, row_of_slot: Tensor) -> Tensor:
    tokens = rows.new_empty(row_of_slot.size(0), rows.size(1))
    programs, sizes = _blocks(row_of_slot, rows.size(1))
    _combine(programs, (rows.contiguous(), row_of_slot, tokens), sizes)
    return tokens


def _blocks(row_of_slot: Tensor, width: int) -> tuple[int, tuple[int, ...]]:
    count, topk = row_of_slot.shape
    columns = min(1 << (width - 1).bit_length(), _BLOCK)
    programs = -(-count // (_BLOCK // columns)) * -(-width // columns)
    return programs, (count, topk, width, columns, _BLOCK)
