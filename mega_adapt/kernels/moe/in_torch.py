"""The twins of in_triton.py, in plain torch. They loop over the experts, on the host."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from ..activation.options import Activation
from ..gemm.low_rank import LowRank
from .options import Matrices, Sorting
from .routing_in_torch import choose_experts, choose_experts_backward  # noqa: F401

_FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "quick_gelu": lambda a: a * torch.sigmoid(1.702 * a),
    "relu": F.relu,
    "squared_relu": lambda a: F.relu(a).square(),
}


def sort(chosen: Tensor, experts: int) -> Sorting:
    used = (chosen >= 0) & (chosen < experts)
    keys, order = chosen.where(used, experts).flatten().sort(stable=True)
    offsets = torch.searchsorted(keys, torch.arange(experts + 1, device=keys.device)).int()
    row_of_slot = order.argsort().view_as(chosen).where(used, -1).int()
    return Sorting(offsets.diff(), offsets, order.where(keys < experts, -1).int(), row_of_slot)


def gather(tokens: Tensor, slot_of_row: Tensor, row_of_slot: Tensor) -> Tensor:
    return _with_zero_row(tokens)[slot_of_row // row_of_slot.size(1)]


def combine(rows: Tensor, row_of_slot: Tensor) -> Tensor:
    return _with_zero_row(rows)[row_of_slot].float().sum(1).to(rows.dtype)


def gemm_and_activation(
    tokens: Tensor,
    weights: Tensor,
    sorting: Sorting,
    matrices: Sequence[Tensor],
    biases: Tensor | None,
    activation: Activation,
    keep_preact: bool,
    term: LowRank | None = None,
) -> tuple[Tensor, Tensor | None]:
    rows = gather(tokens, sorting.slot_of_row, sorting.row_of_slot)
    preact = _grouped(rows, sorting, matrices, True, term)
    if biases is not None:
        for bias, span in zip(biases, _spans(sorting), strict=True):
            preact[span] += bias
    preact = preact.to(tokens.dtype)
    postact = weighted_activation(preact, weights, sorting, activation)
    return postact, preact if keep_preact else None


def weighted_activation(
    preact: Tensor, weights: Tensor, sorting: Sorting, options: Activation
) -> Tensor:
    return (_activate(preact.float(), options) * _of_rows(weights, sorting)).to(preact.dtype)


def activation_backward(
    d_postact: Tensor, preact: Tensor, weights: Tensor, sorting: Sorting, activation: Activation
) -> tuple[Tensor, Tensor, Tensor]:
    leaves = preact.detach().float(), _of_rows(weights.detach(), sorting)
    with torch.enable_grad():
        postact = _activate(leaves[0].requires_grad_(), activation) * leaves[1].requires_grad_()
    d_preact, d_weights = torch.autograd.grad(postact, leaves, d_postact.float())
    d_weights = _with_zero_row(d_weights)[sorting.row_of_slot, 0]
    return d_preact.to(preact.dtype), d_weights, postact.detach().to(preact.dtype)


def grouped_gemm(
    rows: Tensor,
    sorting: Sorting,
    matrices: Matrices,
    transposed: bool,
    term: LowRank | None = None,
) -> Tensor:
    return _grouped(rows, sorting, matrices, transposed, term).to(rows.dtype)


def gathered_gemm(
    tokens: Tensor,
    sorting: Sorting,
    matrices: Matrices,
    transposed: bool = False,
    term: LowRank | None = None,
) -> Tensor:
    rows = gather(tokens, sorting.slot_of_row, sorting.row_of_slot)
    return grouped_gemm(rows, sorting, matrices, transposed, term)


def weight_gradients(
    tokens: Tensor,
    rows: Tensor,
    sorting: Sorting,
    transposed: bool,
    totals: Matrices,
    add: bool,
) -> None:
    gathered = gather(tokens, sorting.slot_of_row, sorting.row_of_slot)
    left, right = (rows, gathered) if transposed else (gathered, rows)
    for total, span in zip(totals, _spans(sorting), strict=True):
        if total is not None:
            gradient = left[span].float().t() @ right[span].float()
            total.copy_(total + gradient if add else gradient)


def _with_zero_row(rows: Tensor) -> Tensor:
    """For the index -1."""
    return F.pad(rows, (0, 0, 0, 1))


def _of_rows(weights: Tensor, sorting: Sorting) -> Tensor:
    return _with_zero_row(weights.reshape(-1, 1).float())[sorting.slot_of_row]


def _spans(sorting: Sorting) -> Iterator[slice]:
    return (slice(*ends) for ends in pairwise(sorting.offsets.tolist()))


def _grouped(
    rows: Tensor, sorting: Sorting, matrices: Matrices, transposed: bool, term: LowRank | None
) -> Tensor:
    width = matrices[0].size(0 if transposed else 1)
    out = rows.new_zeros(len(rows), width, dtype=torch.float32)
    for matrix, span in zip(matrices, _spans(sorting), strict=True):
        out[span] = rows[span].float() @ (matrix.t() if transposed else matrix).float()
    return out if term is None else out + _grouped(term.rows, sorting, term.factors, True, None)


def _activate(preact: Tensor, activation: Activation) -> Tensor:
    function, gated, clamp, offset = activation
    if not gated:
        return _FUNCTIONS[function](preact)
    a, b = preact.chunk(2, -1)
    if clamp is not None:
        a, b = a.clamp(max=clamp), b.clamp(-clamp, clamp)
    return _FUNCTIONS[function](a) * (b + offset)
