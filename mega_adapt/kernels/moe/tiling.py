"""How each product is cut into tiles, on each kind of GPU."""

import functools
from typing import Any, Literal, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..launch import Launcher

Product = Literal["activated", "activated_backward", "combined", "weight_gradients"]


class Tiling(NamedTuple):
    columns: int
    depth: int  # of one step along the summed dimension
    warps: int
    stages: int
    piece: int = 32  # the columns that are finished at a time


_HOPPER: dict[Product, Tiling] = {
    "activated": Tiling(256, 64, 8, 4),
    "activated_backward": Tiling(256, 64, 8, 4, 64),
    "combined": Tiling(256, 64, 8, 4),
    "weight_gradients": Tiling(256, 64, 8, 4, 64),
}
# These fit in 64 KiB of shared memory.
_ELSEWHERE = Tiling(128, 32, 8, 4)
_FP32 = Tiling(64, 16, 8, 3)


@functools.cache
def is_hopper(device: int) -> bool:
    return (
        device >= 0 and not torch.version.hip and torch.cuda.get_device_capability(device)[0] == 9
    )


@functools.cache
def _launcher(kernel: Any, warps: int, stages: int) -> Launcher:
    return Launcher(kernel, num_warps=warps, num_stages=stages)


def tiled(kernel: Any, product: Product, operand: Tensor) -> tuple[Launcher, Tiling]:
    if operand.dtype == torch.float32:
        tiling = _FP32
    else:
        tiling = _HOPPER[product] if is_hopper(operand.get_device()) else _ELSEWHERE
    return _launcher(kernel, tiling.warps, tiling.stages), tiling


@triton.jit
def wrapped(column: tl.tensor, WIDTH: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tensor:
    """Past the edge, a tile loads other columns again, and needs no mask."""
    return column if WIDTH % COLUMNS == 0 else column % WIDTH


@triton.jit
def pieces_of(tile: tl.tensor, COUNT: tl.constexpr) -> tl.tuple:
    """Splits the columns, for free. What follows a product then needs fewer registers."""
    if COUNT == 1:
        pieces = (tile,)
    else:
        left, right = tl.split(tile.reshape(tile.shape[0], 2, tile.shape[1] // 2).permute(0, 2, 1))
        pieces = pieces_of(left, COUNT // 2) + pieces_of(right, COUNT // 2)
    return pieces
