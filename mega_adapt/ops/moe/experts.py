"""All of a rank's experts as one operation: sort, two grouped GEMMs, and combine."""

import operator
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...kernels.activation.options import Activation
from ...kernels.gemm.low_rank import LowRank
from ...kernels.hardware import is_hopper
from ...kernels.internals import assert_on_device, bare_apply, triton_is_known
from ...kernels.moe import in_torch
from ...kernels.moe.options import Sorting
from .. import _fp8
from .._device import FLOAT_TYPES, kernels_for
from .._second_order import differentiable_gradients
from ..linear.delivery import deliver
from ..linear.main_grad import refuse_a_second_derivative
from .adapters import AdapterCall, ExpertAdapters
from .fp8 import Fp8Layer
from .matrices import checked_halves, halves
from .sorting import sort_by_expert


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
    adapters: Sequence[ExpertAdapters | None] = (None, None),
    keeps_preact: bool = True,
    fp8: _fp8.Recipe | None = None,
) -> Tensor:
    """For each token, the sum over its slots of second[e] @ (weight * f(first[e] @ token)).

    `tokens` is [tokens, hidden]. `weights` and `chosen` are [tokens, k], and an id e outside
    range(len(first)) marks an empty slot. `fusion` is Megatron's `gradient_accumulation_fusion`.
    `biases` follow the first and the second GEMM, and the second are weighted too. A caller who
    knows that at most `rows` slots are full saves the memory of the others. Without
    `keeps_preact`, backward runs the first GEMM again.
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
    calls = [each and AdapterCall(sorting, each.dropout, not i) for i, each in enumerate(adapters)]
    factors = [
        factor
        for each in adapters
        for factor in (each.stacked(len(first), fusion) if each else (None, None))
    ]
    fp8 = fp8 if len(sorting.slot_of_row) else None  # with no rows, there is nothing to round
    is_tracked = torch.is_grad_enabled()
    settings = _Settings(sorting, activation, fusion, calls, is_tracked, keeps_preact, fp8)
    operands = settings, tokens.contiguous(), weights.contiguous()
    if biases is None:
        return _apply(*operands, None, *factors, *first, *second)
    inner, outer = map(_stacked, biases, (first, second))
    output = _apply(*operands, inner, *factors, *first, *second)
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


class _Settings(NamedTuple):
    sorting: Sorting
    activation: Activation
    fusion: bool
    adapters: Sequence[Any]  # an `AdapterCall` or None, for each GEMM
    is_tracked: bool
    keeps_preact: bool
    fp8: _fp8.Recipe | None
    in_fp8: Sequence[Fp8Layer] = ()

    def gemms(self, kernels: Any, half: int) -> Any:
        """What multiplies by the experts' first or second matrices."""
        return self.in_fp8[half] if self.in_fp8 else kernels


class _Operands(NamedTuple):
    tokens: Tensor
    weights: Tensor
    biases: Tensor | None
    factors: tuple[Sequence[Any], Sequence[Any]]
    first: Sequence[Tensor]
    second: Sequence[Tensor]


def _operands(given: Sequence[Any], activation: Activation, is_checked: bool = False) -> _Operands:
    tokens, weights, biases, *rest = given
    matrices = halves(rest[4:]) if is_checked else checked_halves(rest[4:], tokens, activation)
    return _Operands(tokens, weights, biases, halves(rest[:4]), *matrices)


def _term(kernels: Any, it: _Settings, of: _Operands, half: int, x: Tensor) -> Any:
    return it.adapters[half] and it.adapters[half].forward_term(kernels, x, *of.factors[half])


def _first_gemm(kernels: Any, it: _Settings, of: _Operands, term: Any, keep: bool) -> Any:
    return it.gemms(kernels, 0).gemm_and_activation(
        of.tokens, of.weights, it.sorting, of.first, of.biases, it.activation, keep, term
    )


def _forward(kernels: Any, it: _Settings, of: _Operands, keep: bool) -> tuple[Tensor, Any, Any]:
    """The output, `preact`, and the narrow product of the first GEMM's adapters."""
    term = _term(kernels, it, of, 0, of.tokens)
    postact, preact = _first_gemm(kernels, it, of, term, keep)
    last_term = _term(kernels, it, of, 1, postact)
    rows = it.gemms(kernels, 1).grouped_gemm(postact, it.sorting, of.second, True, last_term)
    del postact
    return (
        kernels.combine(rows, it.sorting.row_of_slot),
        preact,
        term.rows if term and keep else None,
    )


class _Experts(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, it: _Settings, *given: Any) -> Tensor:
        """`given` is the tokens, their weights, the biases, four factors, and all the matrices."""
        of, parameters = _operands(given, it.activation), given[7:]
        is_tracked = it.is_tracked and any(ctx.needs_input_grad)
        kernels = kernels_for("moe", of.tokens)
        if it.fp8:
            pairs = zip((of.first, of.second), halves(parameters), strict=True)
            it = it._replace(in_fp8=[Fp8Layer(it.fp8, own, theirs[0]) for own, theirs in pairs])
        output, *kept = _forward(kernels, it, of, is_tracked and it.keeps_preact)
        if is_tracked:
            ctx.save_for_backward(*kept, *given)
            # Saved-tensor hooks hand back copies, which lack main_grad.
            ctx.parameters, ctx.settings = parameters, it
            uncopied = all(map(operator.is_, (*of.first, *of.second), parameters))
            ctx.checked_at = list(map(Tensor.data_ptr, parameters)) if uncopied else None
        return output

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        (preact, narrow, *given), it = ctx.saved_tensors, ctx.settings
        if it.fp8:
            _fp8.refuse_a_second_derivative()
        if torch.is_grad_enabled():  # under `create_graph`
            return None, *_with_a_graph(ctx, given, upstream)
        of = _operands(
            given, it.activation, ctx.checked_at == list(map(Tensor.data_ptr, given[7:]))
        )
        kernels, upstream, sorting = (
            kernels_for("moe", of.tokens),
            upstream.contiguous(),
            it.sorting,
        )
        _, for_tokens, for_weights, for_biases, *for_others = ctx.needs_input_grad
        d_factors: list[Tensor | None] = [None] * 4

        def gradients(half: int, by_token: Tensor, by_row: Tensor) -> list[Tensor | None]:
            parameters, needed = halves(ctx.parameters)[half], halves(for_others[4:])[half]
            gemm = it.gemms(kernels, half).weight_gradients
            compute = partial(gemm, by_token, by_row, sorting, half == 0)
            return (
                deliver(parameters, needed, it.fusion, compute)
                if any(needed)
                else [None] * len(needed)
            )

        def back_through(half: int, dy: Tensor, multiply: Any) -> tuple[Tensor, Any]:
            multiply = partial(multiply, dy, sorting, of[4 + half], False)
            if (adapter := it.adapters[half]) is None:
                return multiply(None), None
            term = adapter.backward_term(kernels, dy, *of.factors[half])
            return adapter.input_gradient(kernels, multiply, term), term

        if preact is None:
            term = _term(kernels, it, of, 0, of.tokens)
            preact = _first_gemm(kernels, it, of, term, True)[1]
        else:
            term = it.adapters[0] and LowRank(narrow, of.factors[0][1])
        d_postact, d_term = back_through(1, upstream, it.gemms(kernels, 1).gathered_gemm)
        d_preact, d_weights, postact = kernels.activation_backward(
            d_postact, preact, of.weights, sorting, it.activation
        )
        d_second = gradients(1, upstream, postact)
        if any(for_others[2:4]):
            terms = _term(kernels, it, of, 1, postact), d_term
            d_factors[2:] = it.adapters[1].factor_gradients(kernels, postact, upstream, *terms)
        del d_postact, postact, preact
        for layer in it.in_fp8:
            layer.finish()
        d_first, d_tokens = gradients(0, of.tokens, d_preact), None
        if for_tokens or any(for_others[:2]):
            d_rows, d_term = back_through(0, d_preact, it.gemms(kernels, 0).grouped_gemm)
            d_tokens = kernels.combine(d_rows, sorting.row_of_slot) if for_tokens else None
        if any(for_others[:2]):
            terms = term, d_term
            d_factors[:2] = it.adapters[0].factor_gradients(kernels, of.tokens, d_preact, *terms)
        for layer in it.in_fp8:
            layer.finish()
        d_biases = _sums_by_expert(d_preact, sorting) if for_biases else None
        d_weights = d_weights if for_weights else None
        return None, d_tokens, d_weights, d_biases, *d_factors, *d_first, *d_second


_apply = bare_apply(_Experts)


def _with_a_graph(ctx: Any, given: Sequence[Any], upstream: Tensor) -> list[Tensor | None]:
    it = ctx.settings
    refuse_a_second_derivative(it.fusion and any(hasattr(w, "main_grad") for w in ctx.parameters))

    def in_a_loop(*given: Any) -> Tensor:
        return _forward(in_torch, it, _operands(given, it.activation, True), False)[0]

    return differentiable_gradients(in_a_loop, given, ctx.needs_input_grad[1:], upstream)


def _sums_by_expert(rows: Tensor, sorting: Sorting) -> Tensor:
    """A bias is the weight of an input that is always 1. The narrowest GEMM has 16 of those."""
    ones = rows.new_ones(sorting.row_of_slot.size(0), 16)
    sums = rows.new_empty(sorting.counts.size(0), 16, rows.size(1))
    kernels_for("moe", rows).weight_gradients(ones, rows, sorting, False, sums.unbind(), False)
    return sums[:, 0].contiguous()
