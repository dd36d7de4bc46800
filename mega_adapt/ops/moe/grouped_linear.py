"""One linear layer of all experts, on rows that are already sorted by expert."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...kernels.internals import bare_apply
from ...kernels.moe import in_torch
from ...kernels.moe.options import Sorting
from .. import _fp8
from .._device import kernels_for
from .._second_order import differentiable_gradients
from ..linear.delivery import deliver
from ..linear.main_grad import refuse_a_second_derivative
from .fp8 import Fp8Layer
from .matrices import alike
from .sorting import experts_of_rows, sort_by_expert


@torch.compiler.disable  # it reads addresses, and writes to main_grad
def grouped_linear(
    rows: Tensor,
    counts: Tensor,
    weights: Sequence[Tensor],
    biases: list[Tensor],
    fusion: bool,
    fp8: _fp8.Recipe | None = None,
) -> Tensor:
    """The counts add up to the rows. There may be no biases."""
    experts = experts_of_rows(counts, rows)
    sorting = sort_by_expert(experts, len(weights))
    output: Tensor = _apply(rows.contiguous(), sorting, fusion, fp8, *weights)
    if not biases:
        return output
    # As a GEMM, whose gradient adds up each expert's rows in fp32.
    one_hot = experts.view(-1, 1) == torch.arange(len(biases), device=rows.device)
    return output.addmm(one_hot.to(rows.dtype), torch.stack(biases))


class _GroupedLinear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, rows: Tensor, sorting: Sorting, fusion: bool, fp8: Any, *weights: Tensor
    ) -> Any:
        ctx.save_for_backward(rows if any(ctx.needs_input_grad[4:]) else None, *weights)
        ctx.sorting, ctx.fusion, ctx.weights = sorting, fusion, weights
        matrices = alike(weights, (len(weights[0]), rows.size(1)), rows)
        ctx.in_fp8 = fp8 and Fp8Layer(fp8, matrices, weights[0])
        kernels = ctx.in_fp8 or kernels_for("moe", rows)
        # No view, so that the caller may change it in place.
        return kernels.grouped_gemm(rows, sorting, matrices, True).detach()

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        (rows, *weights), sorting, dy = ctx.saved_tensors, ctx.sorting, dy.contiguous()
        for_rows, _, _, _, *for_weights = ctx.needs_input_grad
        if ctx.in_fp8:
            _fp8.refuse_a_second_derivative()
        if torch.is_grad_enabled():  # under `create_graph`
            refuse_a_second_derivative(ctx.fusion and any(for_weights))
            if rows is None:
                return in_torch.grouped_gemm(dy, sorting, weights, False), *[None] * (
                    3 + len(weights)
                )

            def in_a_loop(rows: Tensor, *weights: Tensor) -> Tensor:
                return in_torch.grouped_gemm(rows, sorting, weights, True)

            needed = for_rows, *for_weights
            dx, *of_weights = differentiable_gradients(in_a_loop, (rows, *weights), needed, dy)
            return dx, None, None, None, *of_weights
        kernels = ctx.in_fp8 or kernels_for("moe", dy)
        matrices = alike(weights, weights[0].shape, dy)
        dx = kernels.grouped_gemm(dy, sorting, matrices, False) if for_rows else None
        if rows is not None and rows.size(1) < dy.size(1):  # the narrower side is not gathered
            compute = partial(kernels.weight_gradients, dy, rows, sorting, False)
        else:
            compute = partial(kernels.weight_gradients, rows, dy, sorting, True)
        of_weights = deliver(ctx.weights, for_weights, ctx.fusion, compute)
        if ctx.in_fp8:
            ctx.in_fp8.finish()
        return dx, None, None, None, *of_weights


_apply = bare_apply(_GroupedLinear)
