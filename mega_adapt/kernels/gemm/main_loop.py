"""A @ B.T for one tile, in fp32. A loader gives BLOCK_K columns of A's or B's rows, from `k` on."""

import triton
import triton.language as tl


@triton.jit
def main_loop(
    LOAD_A: tl.constexpr,
    a: tl.tuple,
    LOAD_B: tl.constexpr,
    b: tl.tuple,
    start: tl.tensor,
    end: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> tl.tensor:
    """`a` and `b` are for the loaders. Assigning them first would make tensors of constexprs."""
    tile = tl.full((BLOCK_M, BLOCK_N), 0.0, tl.float32)
    for k in range(start, end, BLOCK_K):
        left, right = LOAD_A(a, k, end, BLOCK_K), LOAD_B(b, k, end, BLOCK_K)
        tile = tl.dot(left, right.T, tile, input_precision="ieee")
    return tile


@triton.jit
def by_tma(operand: tl.tuple, k: tl.tensor, end: tl.tensor, BLOCK_K: tl.constexpr) -> tl.tensor:
    """A matrix's descriptor, and the first row. TMA reads zeros past the edges."""
    matrix, row = operand
    return matrix.load([row, k])


@triton.jit
def gathered(operand: tl.tuple, k: tl.tensor, K: tl.constexpr, BLOCK_K: tl.constexpr) -> tl.tensor:
    """A contiguous matrix, and the rows' numbers."""
    matrix, rows = operand
    along = k + tl.arange(0, BLOCK_K)[None, :]
    place = rows[:, None].to(tl.int64) * K + along
    if K % 16 == 0:  # flattening forgets these two facts, and the loads would not run ahead
        place = tl.max_contiguous(tl.multiple_of(place, [1, 16]), [1, BLOCK_K])
    return _load_up_to(matrix + place, along, K, BLOCK_K)


@triton.jit
def strided(operand: tl.tuple, k: tl.tensor, K: tl.constexpr, BLOCK_K: tl.constexpr) -> tl.tensor:
    """The rows' addresses, and the distance between a row's elements."""
    rows, stride = operand
    along = k + tl.arange(0, BLOCK_K)[None, :]
    return _load_up_to(rows[:, None] + along * stride, along, K, BLOCK_K)


@triton.jit
def _load_up_to(
    at: tl.tensor, along: tl.tensor, K: tl.constexpr, BLOCK_K: tl.constexpr
) -> tl.tensor:
    is_whole: tl.constexpr = K // BLOCK_K * BLOCK_K == K  # the interpreter lacks int % constexpr
    return tl.load(at) if is_whole else tl.load(at, mask=along < K, other=0.0)
