"""The adapters of one of the experts' two GEMMs. Their wide product is a part of that GEMM."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ...kernels.gemm.low_rank import LowRank
from ...kernels.internals import add_to_each, bare_apply
from ...kernels.moe.options import Sorting
from .._dropout import Dropout
from ..linear.delivery import deliver


class ExpertAdapters(NamedTuple):
    """A factor is a matrix for each expert, those stacked in one tensor, or one matrix for all."""

    down: Sequence[Tensor]
    up: Sequence[Tensor]
    scale: float
    dropout: float = 0.0

    def stacked(self, experts: int, fusion: bool) -> tuple[Tensor, Tensor]:
        """[experts, rank, inputs] and [experts, outputs, rank], with the scale in the second."""
        down, up = (_stack(fusion, *weights) for weights in (self.down, self.up))
        if lacking := -down.size(1) % 16:
            down, up = pad(down, (0, 0, 0, lacking)), pad(up, (0, lacking))
        up = up if self.scale == 1 else up * self.scale
        return down.expand(experts, -1, -1).contiguous(), up.expand(experts, -1, -1).contiguous()


class _Stack(torch.autograd.Function):
    """Autograd would launch a kernel for each expert's gradient, and DDP another."""

    @staticmethod
    def forward(ctx: Any, fusion: bool, *weights: Tensor) -> Tensor:
        ctx.weights, ctx.fusion = weights, fusion
        return torch.stack(weights).flatten(0, -3)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Any:
        gradients = upstream.reshape(len(ctx.weights), *ctx.weights[0].shape)
        if torch.is_grad_enabled():
            return None, *gradients

        def compute(totals: Any, add: bool) -> None:
            places = [index for index, each in enumerate(totals) if each is not None]
            sums, terms = (
                [totals[i] for i in places],
                gradients.to(totals[places[0]].dtype).unbind(),
            )
            for each in () if add else sums:
                each.zero_()
            add_to_each(sums, [terms[i] for i in places])

        return None, *deliver(ctx.weights, ctx.needs_input_grad[1:], ctx.fusion, compute)


_stack = bare_apply(_Stack)


class AdapterCall:
    """One call. The first GEMM reads tokens and makes rows, and the second does the reverse."""

    def __init__(self, sorting: Sorting, dropout: float, reads_tokens: bool) -> None:
        self.sorting, self.dropout, self.reads_tokens = sorting, Dropout(dropout), reads_tokens

    def forward_term(self, kernels: Any, x: Tensor, down: Tensor, up: Tensor) -> LowRank:
        x, are_tokens = self._dropped(kernels, x)
        multiply = kernels.gathered_gemm if are_tokens else kernels.grouped_gemm
        return LowRank(multiply(x, self.sorting, down, True), up)

    def backward_term(self, kernels: Any, dy: Tensor, down: Tensor, up: Tensor) -> LowRank:
        multiply = kernels.grouped_gemm if self.reads_tokens else kernels.gathered_gemm
        return LowRank(multiply(dy, self.sorting, up, False), down.mT)

    def input_gradient(self, kernels: Any, multiply: Any, term: LowRank) -> Tensor:
        """`multiply(term)` is the GEMM that gives the rows' gradient."""
        if not self.dropout.probability:
            return multiply(term)  # type: ignore[no-any-return]
        own = kernels.grouped_gemm(term.rows, self.sorting, term.factors.mT, False)
        return self.dropout(own).add_(multiply(None))

    def factor_gradients(
        self, kernels: Any, x: Tensor, dy: Tensor, forward: LowRank, backward: LowRank
    ) -> tuple[Tensor, Tensor]:
        (x, are_tokens), by_token = self._dropped(kernels, x), self.sorting
        rows = torch.arange(len(forward.rows), dtype=torch.int32, device=x.device)
        by_row = by_token._replace(slot_of_row=rows, row_of_slot=rows[:, None])
        of_down, of_up = torch.empty_like(backward.factors.mT), torch.empty_like(forward.factors)
        of_x, of_dy = by_token if are_tokens else by_row, by_row if self.reads_tokens else by_token
        kernels.weight_gradients(x, backward.rows, of_x, True, of_down, False)
        kernels.weight_gradients(dy, forward.rows, of_dy, False, of_up, False)
        return of_down, of_up

    def _dropped(self, kernels: Any, x: Tensor) -> tuple[Tensor, bool]:
        """The adapters' input, and whether that is tokens. Each row has its own mask."""
        if not self.dropout.probability:
            return x, self.reads_tokens
        if self.reads_tokens:
            x = kernels.gather(x, self.sorting.slot_of_row, self.sorting.row_of_slot)
        return self.dropout(x), False
