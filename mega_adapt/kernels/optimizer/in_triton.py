"""The optimizer's two passes over the slices that a table lists, in fp32 arithmetic.

    sum_of_squares: the sum of label * gradient ** 2.                  Reads 4 bytes a parameter.
    adam:           g = gradient_scale * gradient + l2 * p             Reads 16, and writes 14.
                    m += (1 - beta1) * (g - m)
                    v = beta2 * v + (1 - beta2) * g ** 2
                    p -= decay * p + step_size * m / (root_correction * sqrt(v) + eps)
                    weight = p, rounded
                    gradient *= gradient_scale, if it is fp32          Writes 4, unless that is 1.

Types are read from the table, so one compiled kernel serves any mix of them. Another serves states
that are not all fp32: with bf16 moments and remainders, Adam reads 12 bytes and writes 8. The state
may lie in the host's pinned memory, which the kernel then reads and writes over the link.
"""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..launch import Launcher
from . import table as _table
from .table import CHUNK, Coefficients, Column, Table, upload

_FIRST_CHUNK, _LENGTH = tl.constexpr(_table.FIRST_CHUNK), tl.constexpr(_table.LENGTH)
_LABEL, _ALIGNED = tl.constexpr(_table.LABEL), tl.constexpr(_table.ALIGNED)
_HEADER, _COEFFICIENTS = tl.constexpr(_table.HEADER), tl.constexpr(len(Coefficients._fields))
_FP32, _BF16, _FP16 = map(tl.constexpr, range(len(_table.TYPES)))
_REMAINDER = tl.constexpr(_table.REMAINDER)
_GRADIENT, _PARAMETER, _EXP_AVG, _EXP_AVG_SQ, _WEIGHT = map(tl.constexpr, range(5))  # the columns
_TILE = 1024  # of a chunk, what Adam holds in registers at a time


@triton.jit
def _find_chunk(
    rows: tl.tensor,
    row_of_chunk: tl.tensor,
    chunk: tl.tensor,
    COLUMNS: tl.constexpr,
    CHUNK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """The chunk's row, its start and length, and whether wide accesses can serve."""
    row = rows + tl.load(row_of_chunk + chunk) * (_HEADER + 2 * COLUMNS)
    start = (chunk - tl.load(row + _FIRST_CHUNK)) * CHUNK
    length = tl.minimum(tl.load(row + _LENGTH) - start, CHUNK).to(tl.int32)
    return row, start, length, (tl.load(row + _ALIGNED) != 0) & (length == CHUNK)


@triton.jit
def _pointer(
    row: tl.tensor, COLUMN: tl.constexpr, TYPE: tl.constexpr, start: tl.tensor, WIDE: tl.constexpr
) -> tl.tensor:
    pointer = tl.load(row + _HEADER + 2 * COLUMN).to(tl.pointer_type(TYPE)) + start
    if WIDE:
        pointer = tl.multiple_of(pointer, 16)
    return pointer


@triton.jit
def _type(row: tl.tensor, COLUMN: tl.constexpr) -> tl.tensor:
    return tl.load(row + _HEADER + 2 * COLUMN + 1)


@triton.jit
def _load_bits(
    row: tl.tensor, COLUMN: tl.constexpr, place: tl.tuple, wanted: tl.tensor, WIDE: tl.constexpr
) -> tl.tensor:
    start, at, inside = place
    return tl.load(_pointer(row, COLUMN, tl.int16, start, WIDE) + at, inside & wanted, 0)


@triton.jit
def _load(
    row: tl.tensor, COLUMN: tl.constexpr, place: tl.tuple, WIDE: tl.constexpr, FP32: tl.constexpr
) -> tl.tensor:
    start, at, inside = place
    pointer = _pointer(row, COLUMN, tl.float32, start, WIDE) + at
    if FP32:
        values = tl.load(pointer, inside, 0.0)
    else:
        # Masks pick the type. After a branch, the values would go through shared memory.
        kind = _type(row, COLUMN)
        fp32 = tl.load(pointer, inside & (kind == _FP32), 0.0)
        bits = _load_bits(row, COLUMN, place, kind != _FP32, WIDE)
        if COLUMN == _PARAMETER:
            upper = _load_bits(row, _WEIGHT, place, kind == _REMAINDER, WIDE).to(tl.int32) << 16
            narrow = (upper + bits.to(tl.int32)).to(tl.float32, bitcast=True)
        else:
            bf16 = bits.to(tl.bfloat16, bitcast=True).to(tl.float32)
            narrow = tl.where(kind == _BF16, bf16, bits.to(tl.float16, bitcast=True).to(tl.float32))
        values = tl.where(kind == _FP32, fp32, narrow)
    return values


@triton.jit
def _store(
    row: tl.tensor,
    COLUMN: tl.constexpr,
    place: tl.tuple,
    values: tl.tensor,
    WIDE: tl.constexpr,
    FP32: tl.constexpr,
) -> None:
    start, at, inside = place
    if FP32:
        tl.store(_pointer(row, COLUMN, tl.float32, start, WIDE) + at, values, inside)
    else:
        kind = _type(row, COLUMN)
        tl.store(
            _pointer(row, COLUMN, tl.float32, start, WIDE) + at, values, inside & (kind == _FP32)
        )
        tl.store(
            _pointer(row, COLUMN, tl.bfloat16, start, WIDE) + at, values, inside & (kind == _BF16)
        )
        if COLUMN == _WEIGHT:
            tl.store(
                _pointer(row, COLUMN, tl.float16, start, WIDE) + at,
                values,
                inside & (kind == _FP16),
            )


@triton.jit
def _store_split(row: tl.tensor, place: tl.tuple, p: tl.tensor, WIDE: tl.constexpr) -> None:
    start, at, inside = place
    bits = tl.where(p == p, p.to(tl.int32, bitcast=True), 0x7FC00000)  # see remainders.py
    upper = (bits + 0x8000) >> 16
    tl.store(_pointer(row, _PARAMETER, tl.int16, start, WIDE) + at, bits.to(tl.int16), inside)
    tl.store(_pointer(row, _WEIGHT, tl.int16, start, WIDE) + at, upper.to(tl.int16), inside)


@triton.jit
def _sum_of_squares_kernel(
    rows: tl.tensor, row_of_chunk: tl.tensor, sums: tl.tensor, CHUNK: tl.constexpr
) -> None:
    row, start, length, wide = _find_chunk(rows, row_of_chunk, tl.program_id(0), 1, CHUNK)
    at = tl.arange(0, CHUNK)
    if wide:
        gradient = _load(row, _GRADIENT, (start, at, at >= 0), True, False)
        total = tl.sum(gradient * gradient)
    else:
        gradient = _load(row, _GRADIENT, (start, at, at < length), False, False)
        total = tl.sum(gradient * gradient)
    # Each program leaves its own sum. Atomics would add them in an order that varies by run.
    tl.store(sums + tl.program_id(0), total * tl.load(row + _LABEL).to(tl.float32))


@triton.jit
def _update_tile(
    row: tl.tensor, coefficients: tl.tensor, place: tl.tuple, WIDE: tl.constexpr, FP32: tl.constexpr
) -> None:
    start, at, inside = place
    p = _load(row, _PARAMETER, place, WIDE, FP32)
    m = _load(row, _EXP_AVG, place, WIDE, FP32)
    v = _load(row, _EXP_AVG_SQ, place, WIDE, FP32)
    gradient = _load(row, _GRADIENT, place, WIDE, False)
    gradient_scale, l2 = tl.load(coefficients), tl.load(coefficients + 1)
    decay, one_minus_beta1 = tl.load(coefficients + 2), tl.load(coefficients + 3)
    beta2, one_minus_beta2 = tl.load(coefficients + 4), tl.load(coefficients + 5)
    step_size, root_correction = tl.load(coefficients + 6), tl.load(coefficients + 7)
    eps = tl.load(coefficients + 8)

    # With each fma spelled out, the bits do not depend on whether the accesses are wide.
    gradient *= gradient_scale
    g = tl.fma(l2, p, gradient)
    m = tl.fma(one_minus_beta1, g - m, m)
    v = tl.fma(beta2, v, one_minus_beta2 * g * g)
    p -= tl.fma(decay, p, step_size * m / tl.fma(root_correction, tl.sqrt_rn(v), eps))

    _store(row, _EXP_AVG, place, m, WIDE, FP32)
    _store(row, _EXP_AVG_SQ, place, v, WIDE, FP32)
    if gradient_scale != 1:
        fp32 = inside & (_type(row, _GRADIENT) == _FP32)
        _store(row, _GRADIENT, (start, at, fp32), gradient, WIDE, True)
    if not FP32:
        is_split = _type(row, _PARAMETER) == _REMAINDER
        _store_split(row, (start, at, inside & is_split), p, WIDE)
        inside &= ~is_split
    _store(row, _PARAMETER, (start, at, inside), p, WIDE, True)
    _store(row, _WEIGHT, (start, at, inside), p, WIDE, False)


@triton.jit(do_not_specialize=["first"])
def _adam_kernel(
    rows: tl.tensor,
    row_of_chunk: tl.tensor,
    groups: tl.tensor,
    first: tl.tensor,
    CHUNK: tl.constexpr,
    TILE: tl.constexpr,
    FP32: tl.constexpr,  # the whole state
) -> None:
    chunk = first + tl.program_id(0)
    row, start, length, wide = _find_chunk(rows, row_of_chunk, chunk, _WEIGHT + 1, CHUNK)
    coefficients = groups + tl.load(row + _LABEL) * _COEFFICIENTS
    at = tl.arange(0, TILE)
    if wide:
        for tile in range(0, CHUNK, TILE):
            _update_tile(row, coefficients, (start + tile, at, at >= 0), True, FP32)
    else:
        for tile in range(0, CHUNK, TILE):
            _update_tile(row, coefficients, (start + tile, at, at < length - tile), False, FP32)


_sum_of_squares = Launcher(_sum_of_squares_kernel, num_warps=8)
_adam = Launcher(_adam_kernel, num_warps=8)


def sum_of_squares(table: Table, columns: Sequence[Column]) -> Tensor:
    sums = torch.empty_like(table.row_of_chunk, dtype=torch.float32)
    _sum_of_squares(len(sums), (table.rows, table.row_of_chunk, sums), (CHUNK,))
    return sums.sum(0, keepdim=True)


def adam_launches(
    table: Table, columns: Sequence[Column], groups: Sequence[Coefficients], count: int
) -> list[Callable[[], None]]:
    """At most `count`, of equal work."""
    coefficients = upload(groups, torch.float32, table.rows.device)
    tensors = table.rows, table.row_of_chunk, coefficients
    sizes, chunks = (CHUNK, _TILE, all(table.is_fp32[1:4])), len(table.row_of_chunk)
    ends = sorted({chunks * i // count for i in range(count + 1)})
    return [partial(_adam, end - first, tensors, (first, *sizes)) for first, end in pairwise(ends)]
