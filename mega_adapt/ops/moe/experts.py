"""All of a rank's experts as one operation: sort, two grouped products, and combine."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ...kernels.moe.options import Activation, Sorting
from .._device import FLOAT_TYPES, kernels_for
from .sorting import sort_by_expert
from .weight_gradients import deliver

__all__ = ["Activation", "run_experts"]


@torch.compiler.disable  # it reads addresses, and writes to main_grad
def run_experts(
    tokens: Tensor,
    weights: Tensor,
    chosen: Tensor,
    first: Sequence[Tensor],
    second: Sequence[Tensor],
    activation: Activation,
    fusion: bool = False,
) -> Tensor:
    """For each token, the sum over its slots of second[e] @ (weight * f(first[e] @ token)).

    `tokens` is [tokens, hidden]. `weights` and `chosen` are [tokens, k], and an id e outside
    range(len(first)) marks an empty slot. `fusion` is Megatron's `gradient_accumulation_fusion`.
    """
    if tokens.dim() != 2 or weights.shape != chosen.shape or chosen.shape[:1] != tokens.shape[:1]:
        raise ValueError(
            "tokens must be [tokens, hidden], and weights and chosen [tokens, k]; got "
            f"{list(tokens.shape)}, {list(weights.shape)} and {list(chosen.shape)}."
        )
    if not first or len(first) != len(second):
        raise ValueError(f"Each expert needs two matrices; got {len(first)} and {len(second)}.")
    if tokens.dtype not in FLOAT_TYPES:
        raise TypeError(f"The experts take float32, float16 or bfloat16; got {tokens.dtype}.")
    sorting = sort_by_expert(chosen, len(first))
    settings = sorting, activation, fusion, torch.is_grad_enabled()
    return _Experts.apply(settings, tokens.contiguous(), weights.contiguous(), *first, *second)


def _alike(matrices: Sequence[Tensor], shape: tuple[int, int], tokens: Tensor) -> Sequence[Tensor]:
    """The kernels reach all the matrices by address, and take the first one's word for the rest."""
    kinds = {(each.shape, each.dtype, each.device, each.stride()) for each in matrices}
    for found in kinds:
        if found[:3] != (shape, tokens.dtype, tokens.device):
            raise ValueError(
                f"These tokens need experts' matrices of {list(shape)} in {tokens.dtype} on "
                f"{tokens.device}; one is {list(found[0])} in {found[1]} on {found[2]}."
            )
    if not all(map(Tensor.data_ptr, matrices)):
        raise ValueError("An expert's matrix has no memory. If it was offloaded, load it first.")
    return matrices if len(kinds) == 1 else [each.contiguous() for each in matrices]


def _halves(both: Sequence[Any]) -> tuple[Sequence[Any], Sequence[Any]]:
    return both[: len(both) // 2], both[len(both) // 2 :]


def _matrices(
    both: Sequence[Tensor], tokens: Tensor, activation: Activation
) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
    (first, second), hidden, width = _halves(both), tokens.size(1), both[-1].size(-1)
    first = _alike(first, ((1 + activation.gated) * width, hidden), tokens)
    return first, _alike(second, (hidden, width), tokens)


class _Experts(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, settings: tuple[Any, ...], tokens: Tensor, weights: Tensor, *parameters: Tensor
    ) -> Tensor:
        sorting, ctx.activation, ctx.fusion, tracked = settings
        kernels, keep = kernels_for("moe", tokens), tracked and any(ctx.needs_input_grad)
        first, second = _matrices(parameters, tokens, ctx.activation)
        after, before = kernels.activated_product(
            tokens, weights, sorting, first, ctx.activation, keep
        )
        if keep:
            ctx.save_for_backward(tokens, weights, before, *parameters)
            # Saved-tensor hooks hand back copies, which lack main_grad.
            ctx.parameters, ctx.sorting = parameters, sorting
        return kernels.combined_product(after, sorting, second, True)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        tokens, weights, before, *saved = ctx.saved_tensors
        sorting: Sorting = ctx.sorting
        kernels, upstream = kernels_for("moe", tokens), upstream.contiguous()
        first, second = _matrices(saved, tokens, ctx.activation)
        _, for_tokens, for_weights, *for_parameters = ctx.needs_input_grad

        def gradients(half: int, rows: Tensor, of_tokens: Tensor) -> list[Tensor | None]:
            def compute(totals: Sequence[Tensor | None], add: bool) -> None:
                kernels.weight_gradients(rows, of_tokens, sorting, totals, half == 1, add)

            parameters, needed = _halves(ctx.parameters)[half], _halves(for_parameters)[half]
            return deliver(parameters, needed, ctx.fusion, compute)

        d_before, d_weights, after = kernels.activated_product_backward(
            upstream, weights, sorting, second, ctx.activation, before
        )
        d_second = gradients(1, after, upstream)
        del after
        d_first = gradients(0, d_before, tokens)
        d_tokens = kernels.combined_product(d_before, sorting, first, False) if for_tokens else None
        return None, d_tokens, d_weights if for_weights else None, *d_first, *d_second
