"""Copies each token to its rows, and sums each token's rows. Both move every row once."""

import triton
import triton.language as tl
from torch import Tensor

from ..launch import Launcher

_BLOCK = 1024


@triton.jit
def _block(
    count: tl.tensor, WIDTH: tl.constexpr, COLUMNS: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tuple:
    """The lines and columns of this program's part of a result, and which of them exist."""
    across: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    lines: tl.constexpr = BLOCK // COLUMNS
    line = (tl.program_id(0) // across).to(tl.int64) * lines + tl.arange(0, lines)[:, None]
    column = tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    return line, column, (line < count) & (column < WIDTH)


@triton.jit
def _gather_kernel(
    tokens: tl.tensor,
    slot_of_row: tl.tensor,
    rows: tl.tensor,
    count: tl.tensor,
    K: tl.constexpr,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, column, inside = _block(count, WIDTH, COLUMNS, BLOCK)
    slot = tl.load(slot_of_row + row, mask=row < count, other=-1).to(tl.int64)
    values = tl.load(tokens + slot // K * WIDTH + column, mask=inside & (slot >= 0), other=0.0)
    tl.store(rows + row * WIDTH + column, values, mask=inside)


@triton.jit
def _combine_kernel(
    rows: tl.tensor,
    row_of_slot: tl.tensor,
    tokens: tl.tensor,
    count: tl.tensor,
    K: tl.constexpr,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token, column, inside = _block(count, WIDTH, COLUMNS, BLOCK)
    total = tl.zeros(inside.shape, tl.float32)
    for j in tl.static_range(K):
        row = tl.load(row_of_slot + token * K + j, mask=token < count, other=-1).to(tl.int64)
        values = tl.load(rows + row * WIDTH + column, mask=inside & (row >= 0), other=0.0)
        total += values.to(tl.float32)
    tl.store(tokens + token * WIDTH + column, total, mask=inside)


_gather = Launcher(_gather_kernel, num_warps=4)
_combine = Launcher(_combine_kernel, num_warps=4)


def gather(tokens: Tensor, slot_of_row: Tensor, k: int) -> Tensor:
    return _launch(_gather, tokens, slot_of_row, k)


def combine(rows: Tensor, row_of_slot: Tensor) -> Tensor:
    return _launch(_combine, rows, row_of_slot, row_of_slot.size(1))


def _launch(kernel: Launcher, source: Tensor, index: Tensor, k: int) -> Tensor:
    count, width = index.size(0), source.size(1)
    result = source.new_empty(count, width)
    columns = min(1 << (width - 1).bit_length(), _BLOCK)
    programs = -(-count // (_BLOCK // columns)) * -(-width // columns)
    kernel(programs, (source.contiguous(), index, result), (count, k, width, columns, _BLOCK))
    return result
