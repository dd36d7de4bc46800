"""Megatron's linear layers keep no input that a norm or an activation of ours can make again."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..._engine import Record
from ...ops.grads.products import add_weight_gradient
from ...ops.layers.recompute import can_recompute, withdraw
from .._megatron import bypass
from .exposure import why_exposed
from .serving import is_traced, megatron, serves

_COPY = "copy_to_tensor_model_parallel_region"


class _WithInput:
    """The context as Megatron's forward left it."""

    def __init__(self, ctx: Any, saved_tensors: tuple[Tensor, Tensor]) -> None:
        self.__dict__.update(vars(ctx), saved_tensors=saved_tensors, _ctx=ctx)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._ctx, name)


def _origin_of(x: Tensor) -> Any | None:
    node: Any = x.grad_fn
    # This one returns its input untouched. Megatron's other mappings may edit it unseen.
    if type(node).__name__ == "_CopyToModelParallelRegionBackward":
        if bypass.why_not(megatron("tensor_parallel.layers"), _COPY):
            return None
        node = node.next_functions[0][0]
    return node if can_recompute(node, x) else None


def _why_keep(ctx: Any, x: Tensor, saved: tuple[Any, ...]) -> str | None:
    layers = megatron("tensor_parallel.layers")
    if ctx._forward_cls is not layers.LinearWithGradAccumulationAndAsyncCommunication:
        return "a subclass has its own backward"
    if len(saved) != 2 or saved[0] is not x:
        return "this release saves other tensors"
    if hasattr(saved[1], "__fsdp_param__") or getattr(ctx, "gtp_remat_size", 1) > 1:
        return "the weights are sharded, so the norm's may be gone by then"
    return None


def dropping_its_input(original: Callable[..., Any], record: Record) -> Callable[..., Any]:
    def forward(ctx: Any, x: Tensor, *rest: Any) -> Any:
        output = original(ctx, x, *rest)
        origin = None if is_traced(record) else _origin_of(x)
        if origin is not None and (reason := why_exposed(origin.callers)):
            withdraw(origin)  # another layer may read it next
            record.note(f"a layer keeps its input, as {reason}", warn=False)
        elif origin is not None and serves(record, _why_keep(ctx, x, ctx.to_save)):
            ctx.save_for_backward(ctx.to_save[1])
            ctx.origin, ctx.has_input_type = origin, output.dtype == x.dtype
        return output

    return forward


def recomputing_its_input(original: Callable[..., Any], record: Record) -> Callable[..., Any]:
    def backward(ctx: Any, gradient: Tensor) -> Any:
        if is_traced(record):
            return original(ctx, gradient)
        if (builds_graph := torch.is_grad_enabled()) and record.takes():
            _refuse_a_wrong_second_derivative(ctx)
        if (origin := getattr(ctx, "origin", None)) is None:
            return original(ctx, gradient)
        record.note()
        (weight,) = ctx.saved_tensors
        fits = hasattr(origin, "recompute_in_backward") and _is_two_products(ctx)
        if builds_graph or not (fits and record.takes(bypass.why_not_body(original))):
            return original(_WithInput(ctx, (origin.recompute(origin), weight)), gradient)
        # The activation's backward kernel goes between the two, and writes the second's input.
        input_gradient = gradient.matmul(weight)
        x = origin.recompute_in_backward(origin, input_gradient)
        rest = [None] * (len(ctx.needs_input_grad) - 2)
        return input_gradient, _weight_gradient(ctx, x, gradient, weight), *rest

    return backward


def _refuse_a_wrong_second_derivative(ctx: Any) -> None:
    if ctx.gradient_accumulation_fusion:
        raise RuntimeError(
            "With gradient_accumulation_fusion, Megatron's DDP drops the weights' gradients that a "
            "second derivative gives. Turn the fusion off to use create_graph=True."
        )
    if ctx.allreduce_dgrad or ctx.sequence_parallel:
        raise RuntimeError(
            "A second derivative through Megatron's tensor-parallel linear layers would lack the "
            "other ranks' part. Use create_graph=True only at a tensor-parallel size of 1."
        )


def _is_two_products(ctx: Any) -> bool:
    """Whether Megatron's backward would do nothing else, as in a row-parallel layer."""
    more = ctx.use_bias or ctx.allreduce_dgrad or ctx.sequence_parallel
    return ctx.has_input_type and not more and ctx.grad_output_buffer is None


def _weight_gradient(ctx: Any, x: Tensor, gradient: Tensor, weight: Any) -> Tensor | None:
    """With Megatron's accumulation fusion, a dummy for DDP's hook to fire on."""
    if not ctx.gradient_accumulation_fusion:
        return gradient.flatten(0, -2).t() @ x.flatten(0, -2)
    if ctx.main_grad is None:
        raise RuntimeError(
            "gradient_accumulation_fusion needs each weight's main_grad. Wrap the model in "
            "Megatron's DistributedDataParallel, or turn the fusion off."
        )
    add_weight_gradient(x, gradient, ctx.main_grad)
    if not hasattr(weight, "grad_added_to_main_grad"):
        return None
    weight.grad_added_to_main_grad = True
    return (torch.zeros_like if getattr(weight, "zero_out_wgrad", False) else torch.empty_like)(
        weight
    )
