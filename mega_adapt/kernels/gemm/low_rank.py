"""An adapter's term of a GEMM, which joins a tile's sum while that is in registers.

With TMA it is a few more steps of the main loop, on other operands. A product outside that loop
would stall it, and Triton 3.6 overwrites operands that are loaded ahead of a flattened loop.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor


class LowRank(NamedTuple):
    """Adds `rows @ factors.mT` to a product. In a grouped GEMM, the rank is a multiple of 16."""

    rows: Tensor  # [the product's rows, rank], contiguous
    factors: Tensor  # [its columns, rank], laid out as the main matrix is; or that for each expert


def steps_of(length: int, term: LowRank | None, block: int) -> tuple[int, int]:
    """Where the main loop turns to the adapter's operands, and where it ends."""
    main = length + -length % block
    return main, length if term is None else main + term.rows.size(1)


@triton.jit
def either(main: tl.tensor, adapters: tl.tensor, k: tl.tensor, MAIN: tl.constexpr) -> tl.tuple:
    """Of two descriptors or addresses, the one that this step of the main loop reads, and where."""
    chosen = main
    if k >= MAIN:
        chosen = adapters
    return chosen, tl.where(k >= MAIN, k - MAIN, k)


@triton.jit
def either_by_tma(
    operand: tl.tuple, k: tl.tensor, end: tl.tensor, BLOCK_K: tl.constexpr
) -> tl.tensor:
    """Two descriptors, where the second begins, and the first row."""
    matrix, k = either(operand[0], operand[1], k, operand[2])
    return matrix.load([operand[3], k])


@triton.jit
def either_gathered(
    operand: tl.tuple, k: tl.tensor, END: tl.constexpr, BLOCK_K: tl.constexpr
) -> tl.tensor:
    """Two contiguous matrices, where the second begins, each one's rows, and the first's width."""
    MAIN: tl.constexpr = operand[2]
    LENGTH: tl.constexpr = operand[5]
    width = tl.where(k >= MAIN, END - MAIN, LENGTH)
    rows = tl.where(k >= MAIN, operand[4], operand[3].to(tl.int32))
    matrix, k = either(operand[0], operand[1], k, MAIN)
    along = tl.multiple_of(k, BLOCK_K) + tl.arange(0, BLOCK_K)[None, :]
    place = rows[:, None].to(tl.int64) * width + along
    place = tl.max_contiguous(tl.multiple_of(place, [1, 16]), [1, BLOCK_K])
    return tl.load(matrix + place, mask=along < tl.multiple_of(width, 16), other=0.0)


@triton.jit
def added(
    tile: tl.tensor,
    rows: tl.tensor,  # the addresses of the tile's, as the next are of its columns' factors
    factors: tl.tensor,
    RANK: tl.constexpr,
    RANK_STEP: tl.constexpr,
) -> tl.tensor:
    """After the main loop, where there is no TMA."""
    for start in tl.static_range(0, RANK, 16):
        along = start + tl.arange(0, 16)
        left = tl.load(rows[:, None] + along[None, :])
        right = tl.load(factors[None, :] + along[:, None] * RANK_STEP)
        tile = tl.dot(left, right, tile, input_precision="ieee")
    return tile
