"""The twin of in_triton.py, which also serves other GPUs than Hopper."""

import torch
from torch import Tensor

from ..gemm.low_rank import LowRank


def gemm(x: Tensor, matrix: Tensor, term: LowRank, bias: Tensor | None, out: Tensor) -> None:
    """The small product goes first, as the large GEMM reads it back at little cost."""
    if bias is None:
        torch.mm(term.rows, term.factors.t(), out=out)
    else:
        torch.addmm(bias, term.rows, term.factors.t(), out=out)
    out.addmm_(x, matrix.t())
