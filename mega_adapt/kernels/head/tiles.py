"""A tile of logits in registers. Every kernel makes them here, so all get the same bits."""

import inspect
from collections.abc import Callable
from typing import Any

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from ..gemm.main_loop import by_tma, main_loop
from ..gemm.tiles import corner as corner_in_bands
from ..gemm.tiles import pieces_of
from ..loss.logits import EXACT
from ..loss.options import Options

# Kernels may read only constexpr globals.
BLOCK_M, BLOCK_N, BLOCK_K = map(tl.constexpr, (128, 256, 64))
TILED = {"num_warps": 8, "num_stages": 4, **EXACT}


def kernel(function: Callable[..., None]) -> Any:
    """Compiles no variant for a size or a vector's address. They would gain nothing."""
    names = inspect.signature(function).parameters
    sizes = "tokens", "width", "real_width", "choices", "vocab_size", "shard_start"
    vectors = "target", "temperature", "normalizer", "upstream", "entropy_upstream"
    return triton.jit(
        function,
        do_not_specialize=[name for name in sizes if name in names],
        do_not_specialize_on_alignment=[name for name in vectors if name in names],
    )


def descriptors(
    hidden: Tensor, weight: Tensor, out: Tensor | None
) -> tuple[TensorDescriptor | None, ...]:
    """TMA reads zeros past a matrix's edges, and drops what is written there."""
    blocks = (BLOCK_M, BLOCK_K), (BLOCK_N, BLOCK_K), (BLOCK_M, BLOCK_N // 2)
    return tuple(
        None if matrix is None else TensorDescriptor.from_tensor(matrix, [n.value for n in block])
        for matrix, block in zip((hidden, weight, out), blocks, strict=True)
    )


def real_width_of(weight: Tensor, options: Options) -> int:
    """This shard's columns that are not padding."""
    return min(max(options.vocab_size - options.shard_start, 0), len(weight))


@triton.jit
def count_tiles(tokens: tl.tensor, width: tl.tensor) -> tl.tensor:
    return (tokens + BLOCK_M - 1) // BLOCK_M * ((width + BLOCK_N - 1) // BLOCK_N)


@triton.jit
def corner(
    tile: tl.tensor, tokens: tl.tensor, width: tl.tensor, SIZE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    band: tl.constexpr = 32 if SIZE <= 1024 else 16  # its hidden states must stay in the L2 cache
    return corner_in_bands(tile, tokens, width, band, BLOCK_M, BLOCK_N)


@triton.jit
def rounded(x: tl.tensor, dtype: tl.constexpr, UNROUNDED: tl.constexpr) -> tl.tensor:
    """To the nearest 16-bit value, ties to even, as stock's logits are; the result stays in fp32.

    Subtracting a multiple of x pushes its low bits out; adding one would fail just below a power
    of 2. A conversion would occupy the unit that exp needs.
    """
    multiple: tl.constexpr = 1.0 if UNROUNDED else 2.0 ** (23 - dtype.fp_mantissa_width)
    return tl.fma(x, multiple, tl.fma(x, -multiple, x))


@triton.jit
def logits_at(
    hidden: tl.tensor,
    weight: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    SIZE: tl.constexpr,
    UNROUNDED: tl.constexpr,
) -> tl.tensor:
    sums = main_loop(
        by_tma, (hidden, row), by_tma, (weight, column), 0, SIZE, BLOCK_M, BLOCK_N, BLOCK_K
    )
    # Keep this ahead of any branch: Triton 3.6 waits for the GEMM only where it is first used.
    return rounded(sums, hidden.dtype, UNROUNDED)


@triton.jit
def load_or_one(vector: tl.tensor, rows: tl.tensor) -> tl.tensor:
    if vector is None:
        return 1.0
    else:
        return tl.load(vector + rows)


@triton.jit
def tempered(values: tl.tensor, scale: tl.tensor, temperature: tl.tensor) -> tl.tensor:
    if scale is not None:
        values *= scale / temperature
    return values


@triton.jit
def without_padding(
    values: tl.tensor, column: tl.tensor, real_width: tl.tensor, FILL: tl.constexpr
) -> tl.tensor:
    if column + BLOCK_N > real_width:
        values = tl.where(tl.arange(0, BLOCK_N)[None, :] < real_width - column, values, FILL)
    return values


@triton.jit
def store_tile(out: tl.tensor, row: tl.tensor, column: tl.tensor, values: tl.tensor) -> None:
    """In halves, which leaves shared memory for a fourth stage of loads."""
    left, right = pieces_of(values.to(out.dtype), 2)
    out.store([row, column], left)
    out.store([row, column + BLOCK_N // 2], right)
