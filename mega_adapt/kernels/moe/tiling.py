"""How the GEMMs are cut into tiles, on each kind of GPU."""

import functools
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..hardware import is_hopper
from ..launch import Launcher


class Tiling(NamedTuple):
    block_n: int
    block_k: int
    warps: int
    stages: int


_HOPPER = Tiling(256, 64, 8, 4)
# These fit in 64 KiB of shared memory.
_ELSEWHERE = Tiling(128, 32, 8, 4)
_FP32 = Tiling(64, 16, 8, 3)


@functools.cache
def _launcher(kernel: Any, warps: int, stages: int) -> Launcher:
    return Launcher(kernel, num_warps=warps, num_stages=stages)


def indirect(stages: int) -> int:
    """For a loop that loads where to load from. Triton gives each of the two half of its lead."""
    return stages if torch.version.hip else 2 * stages - 1  # AMD's keeps a buffer for each stage


def is_narrow(width: int, length: int) -> bool:
    """As an adapter's product is, which would leave most of Hopper's tile empty."""
    return width <= 128 and length >= max(6 * width, 256)


def tiled(
    kernel: Any, operand: Tensor, width: int, is_indirect: bool = False
) -> tuple[Launcher, Tiling]:
    if operand.dtype == torch.float32:
        tiling = _FP32
    else:
        tiling = _HOPPER if is_hopper(operand.get_device()) else _ELSEWHERE
    if (columns := max(1 << (width - 1).bit_length(), 16)) < tiling.block_n:
        tiling = tiling._replace(block_n=columns, warps=4 if columns <= 64 else tiling.warps)
    stages = indirect(tiling.stages) if is_indirect else tiling.stages
    return _launcher(kernel, tiling.warps, stages), tiling


@triton.jit
def token_of(slot_of_row: tl.tensor, row: tl.tensor, TOPK: tl.constexpr) -> tl.tensor:
    """Unsigned, since that divides in fewer steps."""
    return tl.load(slot_of_row + row).to(tl.uint32) // TOPK


@triton.jit
def tile_of(
    tiles: tl.tensor, work: tl.tensor, WIDTH: tl.constexpr, BLOCK_N: tl.constexpr
) -> tl.tuple:
    """Its line in `Sorting.tiles`, and its first column.

    Neighbouring tiles share their rows and their expert, which the cache then holds.
    """
    across: tl.constexpr = (WIDTH + BLOCK_N - 1) // BLOCK_N
    return tiles + 3 * (work // across), work % across * BLOCK_N
