"""A tile's place and columns."""

import triton
import triton.language as tl


@triton.jit
def corner(
    tile: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    BAND: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The tile's first row and column. A band of tiles' rows shares each read of the weight."""
    per_band = BAND * ((width + BLOCK_N - 1) // BLOCK_N)
    first = tile // per_band * BAND
    rows = tl.minimum((height + BLOCK_M - 1) // BLOCK_M - first, BAND)
    return (first + tile % per_band % rows) * BLOCK_M, tile % per_band // rows * BLOCK_N


@triton.jit
def wrapped(column: tl.tensor, WIDTH: tl.constexpr, BLOCK_N: tl.constexpr) -> tl.tensor:
    """Past the edge, a tile loads other columns again, and needs no mask."""
    return column if WIDTH % BLOCK_N == 0 else column % WIDTH


@triton.jit
def _halves(tile: tl.tensor) -> tl.tuple:
    return tl.split(tile.reshape(tile.shape[0], 2, tile.shape[1] // 2).permute(0, 2, 1))


@triton.jit
def pieces_of(tile: tl.tensor, COUNT: tl.constexpr) -> tl.tuple:
    """Splits the columns in 1, 2 or 4, for free. What follows then needs fewer registers."""
    if COUNT == 1:
        pieces = (tile,)
    elif COUNT == 2:
        pieces = _halves(tile)
    else:
        left, right = _halves(tile)
        a, b = _halves(left)
        c, d = _halves(right)
        pieces = a, b, c, d  # type: ignore[assignment]
    return pieces
