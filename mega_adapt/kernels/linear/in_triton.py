"""out = x @ matrix.T + an adapter's term + bias, in one pass and with one rounding, on Hopper."""

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from ..gemm.low_rank import LowRank, either, either_by_tma, steps_of
from ..gemm.main_loop import main_loop
from ..gemm.tiles import corner, pieces_of, wrapped
from ..hardware import is_hopper
from ..internals import triton_is_known
from ..launch import Launcher
from ..persistent import programs
from . import in_torch

_BLOCK_M, _BLOCK_N, _BLOCK_K, _BAND = 128, 256, 64, 16


@triton.jit
def _columns(operand: tl.tuple, k: tl.tensor, end: tl.tensor, BLOCK_K: tl.constexpr) -> tl.tensor:
    matrix, k = either(operand[0], operand[1], k, operand[2])
    return matrix.load([k, operand[3]]).T


@triton.jit(do_not_specialize=["tokens"])
def _adapted_gemm_kernel(
    like: tl.tensor,  # the launcher learns the device from it
    bias: tl.tensor,
    x: tl.tensor_descriptor,
    rows: tl.tensor_descriptor,
    matrix: tl.tensor_descriptor,
    factors: tl.tensor_descriptor,
    out: tl.tensor_descriptor,
    tokens: tl.tensor,
    MAIN: tl.constexpr,
    END: tl.constexpr,
    WIDTH: tl.constexpr,
    BY_COLUMNS: tl.constexpr,
    BAND: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """A program takes tile after tile, and loads its next tile as it stores the last."""
    LOAD_B: tl.constexpr = _columns if BY_COLUMNS else either_by_tma
    count = (tokens + BLOCK_M - 1) // BLOCK_M * ((WIDTH + BLOCK_N - 1) // BLOCK_N)
    finished = tl.program_id(0) - tl.num_programs(0)
    for tile in tl.range(tl.program_id(0), count, tl.num_programs(0), flatten=True):
        top, left = corner(tile, tokens, WIDTH, BAND, BLOCK_M, BLOCK_N)
        a, b = (x, rows, MAIN, top), (matrix, factors, MAIN, left)
        total = main_loop(either_by_tma, a, LOAD_B, b, 0, END, BLOCK_M, BLOCK_N, BLOCK_K)
        finished += tl.num_programs(0)
        top, left = corner(finished, tokens, WIDTH, BAND, BLOCK_M, BLOCK_N)
        if bias is not None:
            total += tl.load(bias + wrapped(left + tl.arange(0, BLOCK_N), WIDTH, BLOCK_N))[None, :]
        halves = pieces_of(total.to(out.dtype), 2)
        for i in tl.static_range(2):
            out.store([top, left + i * (BLOCK_N // 2)], halves[i])


_adapted_gemm = Launcher(_adapted_gemm_kernel, num_warps=8, num_stages=4)


def why_unserved(matrix: Tensor, rank: int) -> str | None:
    """TMA moves rows of whole 16 bytes."""
    if matrix.itemsize != 2 or not (is_hopper(matrix.get_device()) and triton_is_known()):
        return "the kernel needs 16-bit weights, a Hopper GPU and a Triton that we know"
    if any(size % 8 for size in (*matrix.shape, rank)) or matrix.data_ptr() % 16:
        return "the rank or a width is no multiple of 8, or the weight is not aligned"
    return None


def serves(x: Tensor, matrix: Tensor, term: LowRank) -> bool:
    operands = x, term.rows, matrix, term.factors
    by_rows = matrix.is_contiguous()
    is_dense = all(
        (m if by_rows or i < 2 else m.t()).is_contiguous() for i, m in enumerate(operands)
    )
    fits = is_dense and len(x) > 0 and not any(each.data_ptr() % 16 for each in operands)
    return fits and not why_unserved(matrix, term.rows.size(1))


def gemm(x: Tensor, matrix: Tensor, term: LowRank, bias: Tensor | None, out: Tensor) -> None:
    if not serves(x, matrix, term):
        return in_torch.gemm(x, matrix, term, bias, out)
    by_columns, describe = not matrix.is_contiguous(), TensorDescriptor.from_tensor
    block = [_BLOCK_K, _BLOCK_N] if by_columns else [_BLOCK_N, _BLOCK_K]
    matrices = (
        *(describe(each, [_BLOCK_M, _BLOCK_K]) for each in (x, term.rows)),
        *(describe(each.t() if by_columns else each, block) for each in (matrix, term.factors)),
        describe(out, [_BLOCK_M, _BLOCK_N // 2]),
    )
    sizes = len(x), *steps_of(x.size(1), term, _BLOCK_K), len(matrix), by_columns
    _adapted_gemm(
        programs(x.get_device()),
        (x, bias, *matrices),
        (*sizes, _BAND, _BLOCK_M, _BLOCK_N, _BLOCK_K),
    )
