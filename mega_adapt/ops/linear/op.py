"""Runs a `Linear`. It keeps for backward only what it was given, and never the GEMM's input.

The gradients of the weight and of an adapter need that input. Backward runs a norm a second time
for it, and an activation's backward kernel writes it from what it reads anyway.

The collectives and their order are those of Megatron's and Transformer Engine's layers, so any rank
of the group may run one of those in its place. An adapter's are our own.
"""

from typing import Any

import torch
from torch import Tensor

from ...kernels.internals import bare_apply
from .._device import kernels_of
from ..norm import norm_and_residual
from .adapter import AdapterCall
from .collectives import gathered, summed
from .description import InputActivation, InputNorm, Linear
from .fp8 import apply_in_fp8
from .main_grad import main_grad_of, placeholders, refuse_a_second_derivative
from .wgrad import add_weight_gradient


def linear(x: Tensor, layer: Linear) -> tuple[Tensor, Tensor]:
    """The output, and x again for a residual connection. The kernels must take the tensors."""
    before, bias, residual = layer.before, layer.bias, x
    if isinstance(before, InputNorm):
        # A node of its own, so that DDP's hooks fire in the order of Megatron's layers.
        inputs, residual = norm_and_residual(x, *before, is_read=not layer.fp8)
        kept: tuple[Any, ...] = x, before.weight, before.bias
    else:
        inputs, kept = x, (x, before and before.bias)
    inner_bias = before.bias if isinstance(before, InputActivation) else None
    factors = layer.adapter[:2] if layer.adapter else (None, None)
    apply = apply_in_fp8 if layer.fp8 else _apply
    if bias is not None and layer.parallel_mode == "row":  # once, and not once for each rank
        return apply(inputs, layer.weight, None, inner_bias, *factors, layer, kept) + bias, residual
    return apply(inputs, layer.weight, bias, inner_bias, *factors, layer, kept), residual


class LinearFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        inner_bias: Tensor | None,
        down: Tensor | None,
        up: Tensor | None,
        layer: Linear,
        kept: tuple[Any, ...],
    ) -> Tensor:
        if activated := isinstance(layer.before, InputActivation):
            x = kernels_of("activation", x).activate(x, inner_bias, layer.before.options)
        ctx.layer = layer  # saved-tensor hooks hand back a copy of the weight, without main_grad
        ctx.adapter, narrow = layer.adapter and AdapterCall(layer, layer.adapter), None
        x, _ = gathered(x, layer, "column")
        y = x.new_empty(*x.shape[:-1], len(weight))  # a view could not be changed in place
        if ctx.adapter:
            narrow = ctx.adapter.forward(x.flatten(0, -2), weight, bias, y.flatten(0, -2))
        elif bias is None:
            torch.mm(x.flatten(0, -2), weight.t(), out=y.flatten(0, -2))
        else:
            torch.addmm(bias, x.flatten(0, -2), weight.t(), out=y.flatten(0, -2))
        needs_input = activated or weight.requires_grad or ctx.adapter
        ctx.save_for_backward(weight, narrow, *(kept if needs_input else ()))
        return summed(y, layer)[0] if layer.parallel_mode == "row" else y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        (weight, narrow, *kept), layer, adapter = ctx.saved_tensors, ctx.layer, ctx.adapter
        for_x, for_weight, for_bias, for_inner_bias, for_down, for_up = ctx.needs_input_grad[:6]
        if has_graph := torch.is_grad_enabled():
            fused = layer.accumulation_fusion and (for_weight or for_down or for_up)
            refuse_a_second_derivative(fused, layer.parallel_mode is not None)
        dy, _ = gathered(dy, layer, "row")
        before, rows = layer.before, dy.flatten(0, -2)
        x: Any = None
        dx: Any = None
        gathering = summing = of_down = of_up = None

        if needs_input := for_weight or for_down or (for_up and has_graph):
            is_normed = isinstance(before, InputNorm)
            x = kernels_of("norm", dy).norm(*kept, before.options) if is_normed else kept[0]
            x, gathering = gathered(x, layer, "column", async_op=True)
        d_narrow = adapter and adapter.narrow_gradient(rows)
        if for_x or for_inner_bias:
            dx = adapter.input_gradient(rows, weight, d_narrow) if adapter else rows @ weight
            dx = dx.unflatten(0, dy.shape[:-1])
        if isinstance(before, InputActivation):
            kernels = kernels_of("activation", dy)
            if dx is None:
                x = kernels.activate(*kept, before.options)
            else:
                dx, x = kernels.activate_backward(*kept, dx, before.options, needs_input)
        if gathering is not None:
            gathering.wait()
        if for_x and layer.parallel_mode == "column":
            dx, summing = summed(dx, layer, async_op=True)  # beside the weight's GEMM
        x = x.flatten(0, -2) if needs_input else None
        of_weight = _weight_gradient(x, rows, layer) if for_weight else None
        of_bias = rows.sum(0) if for_bias else None
        if for_up:
            of_up = adapter.factor_gradient(1, adapter.narrow(x) if has_graph else narrow, rows)
        if for_down:
            of_down = adapter.factor_gradient(0, adapter.dropout(x), d_narrow)
        if summing is not None:
            summing.wait()
        of_inner_bias = dx.flatten(0, -2).sum(0) if for_inner_bias else None
        return dx, of_weight, of_bias, of_inner_bias, of_down, of_up, None, None


_apply = bare_apply(LinearFunction)


def _weight_gradient(x: Tensor, dy: Tensor, layer: Linear) -> Tensor | None:
    if not layer.accumulation_fusion or (main_grad := main_grad_of(layer.weight, True)) is None:
        return dy.t() @ x
    add_weight_gradient(x, dy, main_grad)
    return placeholders([layer.weight], fusion=True)[0]
