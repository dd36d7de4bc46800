"""All of a rank's experts as one operation: sort, two grouped GEMMs, and combine."""

import operator
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...kernels.activation.options import Activation
from ...kernels.hardware import is_hopper
from ...kernels.internals import assert_on_device, bare_apply, triton_is_known
from ...kernels.moe import in_torch
from ...kernels.moe.options import Sorting
from .._device import FLOAT_TYPES, kernels_for
from .._second_order import differentiable_gradients
from ..linear.main_grad import refuse_a_second_derivative
from .sorting import sort_by_expert
from .wgrad import deliver


@torch.compiler.disable  # it reads addresses, and writes to main_grad
def run_experts(
    tokens: Tensor,
    weights: Tensor,
    chosen: Tensor,
    first: Sequence[Tensor],
    second: Sequence[Tensor],
    activation: Activation,
    fusion: bool = False,
    biases: tuple[Sequence[Tensor], Sequence[Tensor]] | None = None,
    rows: int | None = None,
) -> Tensor:
    """For each token, the sum over its slots of second[e] @ (weight * f(first[e] @ token)).

    `tokens` is [tokens, hidden]. `weights` and `chosen` are [tokens, k], and an id e outside
    range(len(first)) marks an empty slot. `fusion` is Megatron's `gradient_accumulation_fusion`.
    `biases` follow the first and the second GEMM, and the second are weighted too. A caller who
    knows that at most `rows` slots are full saves the memory of the others.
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
    if rows is not None:
        assert_on_device(sorting.offsets[-1] <= rows, "More slots are full than `rows` allows.")
        sorting = sorting._replace(slot_of_row=sorting.slot_of_row[:rows])
    settings = sorting, activation, fusion, torch.is_grad_enabled()
    operands = settings, tokens.contiguous(), weights.contiguous()
    if biases is None:
        return _apply(*operands, None, *first, *second)
    inner, outer = map(_stacked, biases, (first, second))
    output = _apply(*operands, inner, *first, *second)
    return output.addmm(_by_expert(weights, chosen, len(first)).to(outer.dtype), outer)


def why_no_tma(tokens: Tensor) -> str | None:
    """Why `run_experts` is slower on these tokens than their GPU allows."""
    if tokens.itemsize != 2 or not is_hopper(tokens.get_device()) or triton_is_known():
        return None
    import triton

    return (
        f"the experts use slower kernels, since those with TMA need Triton 3.6 (torch 2.10 or "
        f"2.11), and this is Triton {triton.__version__}"
    )


def _stacked(biases: Sequence[Tensor], matrices: Sequence[Tensor]) -> Tensor:
    stacked, shape = torch.stack(tuple(biases)), (len(matrices), matrices[0].size(0))
    if (stacked.shape, stacked.device) != (shape, matrices[0].device):
        raise ValueError(
            f"These experts need biases of {list(shape)} on {matrices[0].device}; got "
            f"{list(stacked.shape)} on {stacked.device}."
        )
    return stacked.to(matrices[0].dtype)


def _by_expert(weights: Tensor, chosen: Tensor, experts: int) -> Tensor:
    """[tokens, experts]. The empty slots go to a column on either side, which is cut off."""
    columns = chosen.long().clamp(-1, experts) + 1
    return weights.new_zeros(len(weights), experts + 2).scatter_add(1, columns, weights)[:, 1:-1]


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
        ctx: Any,
        settings: tuple[Any, ...],
        tokens: Tensor,
        weights: Tensor,
        biases: Tensor | None,
        *parameters: Tensor,
    ) -> Tensor:
        sorting, ctx.activation, ctx.fusion, tracked = settings
        kernels, keep = kernels_for("moe", tokens), tracked and any(ctx.needs_input_grad)
        first, second = _matrices(parameters, tokens, ctx.activation)
        postact, preact = kernels.gemm_and_activation(
            tokens, weights, sorting, first, biases, ctx.activation, keep
        )
        if keep:
            ctx.save_for_backward(tokens, weights, preact, biases, *parameters)
            # Saved-tensor hooks hand back copies, which lack main_grad.
            ctx.parameters, ctx.sorting = parameters, sorting
            uncopied = all(map(operator.is_, (*first, *second), parameters))
            ctx.checked_at = list(map(Tensor.data_ptr, parameters)) if uncopied else None
        return kernels.combine(
            kernels.grouped_gemm(postact, sorting, second, True), sorting.row_of_slot
        )

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        tokens, weights, preact, biases, *saved = ctx.saved_tensors
        if torch.is_grad_enabled():  # under `create_graph`
            return None, *_with_a_graph(ctx, (tokens, weights, biases, *saved), upstream)
        sorting: Sorting = ctx.sorting
        kernels, upstream = kernels_for("moe", tokens), upstream.contiguous()
        unmoved = ctx.checked_at == list(map(Tensor.data_ptr, saved))
        first, second = _halves(saved) if unmoved else _matrices(saved, tokens, ctx.activation)
        _, for_tokens, for_weights, for_biases, *for_parameters = ctx.needs_input_grad

        def gradients(half: int, by_token: Tensor, by_row: Tensor) -> list[Tensor | None]:
            parameters, needed = _halves(ctx.parameters)[half], _halves(for_parameters)[half]
            compute = partial(kernels.weight_gradients, by_token, by_row, sorting, half == 0)
            return deliver(parameters, needed, ctx.fusion, compute)

        d_preact, d_weights, postact = kernels.activation_backward(
            kernels.gathered_gemm(upstream, sorting, second),
            preact,
            weights,
            sorting,
            ctx.activation,
        )
        d_second = gradients(1, upstream, postact)
        del postact
        d_first, d_tokens = gradients(0, tokens, d_preact), None
        if for_tokens:
            d_rows = kernels.grouped_gemm(d_preact, sorting, first, False)
            d_tokens = kernels.combine(d_rows, sorting.row_of_slot)
        d_biases = _sums_by_expert(d_preact, sorting) if for_biases else None
        return None, d_tokens, d_weights if for_weights else None, d_biases, *d_first, *d_second


_apply = bare_apply(_Experts)


def _with_a_graph(ctx: Any, inputs: tuple[Any, ...], upstream: Tensor) -> list[Tensor | None]:
    refuse_a_second_derivative(ctx.fusion and any(hasattr(w, "main_grad") for w in ctx.parameters))
    sorting, activation = ctx.sorting, ctx.activation

    def in_a_loop(tokens: Tensor, weights: Tensor, biases: Any, *matrices: Tensor) -> Tensor:
        first, second = _halves(matrices)
        postact, _ = in_torch.gemm_and_activation(
            tokens, weights, sorting, first, biases, activation, False
        )
        return in_torch.combine(
            in_torch.grouped_gemm(postact, sorting, second, True), sorting.row_of_slot
        )

    return differentiable_gradients(in_a_loop, inputs, ctx.needs_input_grad[1:], upstream)


def _sums_by_expert(rows: Tensor, sorting: Sorting) -> Tensor:
    """A bias is the weight of an input that is always 1. The narrowest GEMM has 16 of those."""
    ones = rows.new_ones(sorting.row_of_slot.size(0), 16)
    sums = rows.new_empty(sorting.counts.size(0), 16, rows.size(1))
    kernels_for("moe", rows).weight_gradients(ones, rows, sorting, False, sums.unbind(), False)
    return sums[:, 0].contiguous()
