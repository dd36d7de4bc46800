"""A stable counting sort of the tokens' slots by expert, in two launches.

Each program takes a run of slots. It first counts them by expert, and then, knowing every
program's counts, gives each slot its row. Empty slots sort last, as one more expert.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..launch import Launcher
from .options import BLOCK_M, Sorting

_PROGRAMS = 256  # at most, since each reads the counts of all
_CELLS = 8192  # of a table of slots by experts, which stays in registers


@triton.jit
def _matches(
    chosen: tl.tensor, slot: tl.tensor, slots: tl.tensor, EXPERTS: tl.constexpr, BINS: tl.constexpr
) -> tl.tensor:
    """[slots, bins], with a 1 in each slot's bin."""
    expert = tl.load(chosen + slot, mask=slot < slots, other=0)
    expert = tl.where((expert >= 0) & (expert < EXPERTS), expert, EXPERTS)
    return ((expert[:, None] == tl.arange(0, BINS)) & (slot < slots)[:, None]).to(tl.int32)


@triton.jit
def _count_kernel(
    chosen: tl.tensor,
    run_counts: tl.tensor,
    slots: tl.tensor,
    run: tl.tensor,
    EXPERTS: tl.constexpr,
    BINS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    program = tl.program_id(0)
    found = tl.zeros((BLOCK, BINS), tl.int32)
    for start in range(program * run, (program + 1) * run, BLOCK):
        found += _matches(chosen, start + tl.arange(0, BLOCK), slots, EXPERTS, BINS)
    tl.store(run_counts + program * BINS + tl.arange(0, BINS), tl.sum(found, 0))


@triton.jit
def _place_kernel(
    chosen: tl.tensor,
    run_counts: tl.tensor,
    counts: tl.tensor,
    offsets: tl.tensor,
    slot_of_row: tl.tensor,
    row_of_slot: tl.tensor,
    tiles: tl.tensor,
    tiles_used: tl.tensor,
    slots: tl.tensor,
    run: tl.tensor,
    tile_count: tl.tensor,
    EXPERTS: tl.constexpr,
    BINS: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCK_M: tl.constexpr,
) -> None:
    program, programs = tl.program_id(0), tl.num_programs(0)
    expert, lane = tl.arange(0, BINS), tl.arange(0, BLOCK)
    count, earlier = tl.zeros((BINS,), tl.int32), tl.zeros((BINS,), tl.int32)
    for start in range(0, programs, BLOCK):
        other = (start + lane)[:, None]
        found = tl.load(run_counts + other * BINS + expert, mask=other < programs, other=0)
        count += tl.sum(found, 0)
        earlier += tl.sum(tl.where(other < program, found, 0), 0)
    offset = tl.cumsum(count, 0) - count
    if program == 0:
        tl.store(counts + expert, count, mask=expert < EXPERTS)
        tl.store(offsets + expert, offset, mask=expert <= EXPERTS)

    rows = tl.sum(tl.where(expert < EXPERTS, count, 0))
    next_row = offset + earlier
    for start in range(program * run, (program + 1) * run, BLOCK):
        slot = start + lane
        matches = _matches(chosen, slot, slots, EXPERTS, BINS)
        row = tl.sum(matches * (next_row + tl.cumsum(matches, 0) - 1), 1)
        tl.store(slot_of_row + row, tl.where(row < rows, slot, -1), mask=slot < slots)
        tl.store(row_of_slot + slot, tl.where(row < rows, row, -1), mask=slot < slots)
        next_row += tl.sum(matches, 0)

    # Tiles that no expert needs get zeros, and so no rows.
    needed = tl.where(expert < EXPERTS, (count + BLOCK_M - 1) // BLOCK_M, 0)
    first_tile = tl.cumsum(needed, 0) - needed
    tl.store(tiles_used, tl.sum(needed), mask=program == 0)
    for start in range(program * BLOCK, tile_count, programs * BLOCK):
        tile = start + lane
        nth = tile[:, None] - first_tile
        owns, cell = ((nth >= 0) & (nth < needed)).to(tl.int32), tiles + 3 * tile
        tl.store(cell, tl.sum(owns * expert, 1), mask=tile < tile_count)
        tl.store(cell + 1, tl.sum(owns * (offset + nth * BLOCK_M), 1), mask=tile < tile_count)
        tl.store(cell + 2, tl.sum(owns * (offset + count), 1), mask=tile < tile_count)


_count = Launcher(_count_kernel, num_warps=4)
_place = Launcher(_place_kernel, num_warps=4)


def sort(chosen: Tensor, experts: int) -> Sorting:
    chosen, slots = chosen.contiguous(), chosen.numel()
    bins = 1 << experts.bit_length()
    block = min(max(_CELLS // bins, 1), 256)
    run = block * max(-(-slots // (block * _PROGRAMS)), 1)
    programs = max(-(-slots // run), 1)
    tile_count = min(slots // BLOCK_M + experts, slots)
    shapes = (programs, bins), experts, experts + 1, slots, chosen.shape, (tile_count, 3), 1
    run_counts, *results = (chosen.new_empty(shape, dtype=torch.int32) for shape in shapes)
    sizes = experts, bins, block
    _count(programs, (chosen, run_counts), (slots, run, *sizes))
    _place(programs, (chosen, run_counts, *results), (slots, run, tile_count, *sizes, BLOCK_M))
    return Sorting(*results)
