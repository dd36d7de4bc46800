"""Passes over a gradient bucket, in fp32 arithmetic.

    scale_and_square: sum(gradient ** 2), then gradient *= scale. One read; one write if it scales.
    sum_rows:         out = rows[0] + rows[1] + ...               One read of each row; one write.

The sum of squares is the non-finite test too: it is NaN if an element is, else inf if one is.
"""

import torch
import triton
import triton.language as tl

from ..launch import Launcher

_BLOCK = 2048
# Each program leaves its own sum. Atomics would add them in an order that varies from run to run.
_PARTIAL_SUMS = 4096


@triton.jit
def _scale_and_square_kernel(
    gradient: tl.tensor,
    partial_sums: tl.tensor,
    length: tl.tensor,
    scale: tl.tensor,  # None writes nothing
    BLOCK: tl.constexpr,
    PARTIAL_SUMS: tl.constexpr,
) -> None:
    program, programs = tl.program_id(0), tl.num_programs(0)
    lanes = tl.arange(0, BLOCK)
    squares = tl.zeros([BLOCK], tl.float32)
    # Whole tiles need no mask, so their loads are wide whatever the length.
    # Last tile first: backward has just left the bucket's end in the L2 cache.
    whole_tiles = length // BLOCK
    tile = whole_tiles - 1 - program.to(tl.int64)
    while tile >= 0:
        x = tl.load(gradient + tile * BLOCK + lanes).to(tl.float32)
        squares += x * x
        if scale is not None:
            tl.store(gradient + tile * BLOCK + lanes, x * scale)
        tile -= programs
    if program == programs - 1:
        rest, inside = gradient + whole_tiles * BLOCK + lanes, lanes < length % BLOCK
        x = tl.load(rest, mask=inside, other=0.0).to(tl.float32)
        squares += x * x
        if scale is not None:
            tl.store(rest, x * scale, mask=inside)
    tl.store(partial_sums + program, tl.sum(squares))
    if program == 0:
        slots = tl.arange(0, PARTIAL_SUMS)
        tl.store(partial_sums + slots, 0.0, mask=slots >= programs)


@triton.jit(do_not_specialize=["count"])
def _sum_rows_kernel(
    rows: tl.tensor, out: tl.tensor, count: tl.tensor, width: tl.tensor, BLOCK: tl.constexpr
) -> None:
    columns = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < width
    total = tl.load(rows + columns, mask=inside, other=0.0).to(tl.float32)
    row = tl.full([], 1, tl.int64)
    while row < count:
        total += tl.load(rows + row * width + columns, mask=inside, other=0.0).to(tl.float32)
        row += 1
    tl.store(out + columns, total, mask=inside)


_scale_and_square = Launcher(_scale_and_square_kernel, num_warps=4)
_sum_rows = Launcher(_sum_rows_kernel, num_warps=4)


def scale_and_square(gradient: torch.Tensor, scale: float | None) -> torch.Tensor:
    """Returns numbers that add up to the unscaled sum of squares, as many for every bucket."""
    length = gradient.numel()
    partial_sums = gradient.new_empty(_PARTIAL_SUMS, dtype=torch.float32)
    programs = min(length // _BLOCK + 1, _PARTIAL_SUMS)
    _scale_and_square(programs, (gradient, partial_sums), (length, scale, _BLOCK, _PARTIAL_SUMS))
    return partial_sums


def sum_rows(rows: torch.Tensor, out: torch.Tensor) -> None:
    count, width = rows.shape
    _sum_rows(width // _BLOCK + 1, (rows, out), (count, width, _BLOCK))
