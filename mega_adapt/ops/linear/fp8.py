"""Runs a `Linear` whose three GEMMs are in fp8, with the collectives of op.py.

A norm or an activation runs inside the cast of its result. That is written in 16 bits only for an
adapter, or to be gathered. The weight's gradient needs that result cast by columns. An activation's
is kept from forward, and any other is cast again from a tensor that is kept anyway.
"""

from typing import Any

import torch
from torch import Tensor

from ...kernels.fp8.options import BLOCK, Operand, Scaling, Source
from ...kernels.internals import bare_apply
from .._device import kernels_for
from .._fp8 import WeightCasts, refuse_a_second_derivative
from .adapter import AdapterCall
from .collectives import gathered, gathers, summed
from .description import InputActivation, InputNorm, Linear
from .main_grad import main_grad_of, placeholders


def apply_in_fp8(*arguments: Any) -> Any:
    return _apply(*arguments, torch.is_grad_enabled())


class Fp8Function(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        inner_bias: Tensor | None,
        down: Tensor | None,
        up: Tensor | None,
        layer: Any,
        kept: tuple[Any, ...],
        is_tracked: bool,
    ) -> Tensor:
        (recipe, keeps_cast, relay), is_activated = layer.fp8, _is_activated(layer)
        ctx.layer, ctx.weights = layer, WeightCasts([weight], recipe.forward, layer.weight)
        ctx.adapter = adapter = layer.adapter and AdapterCall(layer, layer.adapter)
        trains = is_tracked and weight.requires_grad
        keeps_cast = keeps_cast and trains and is_activated
        source, _ = _input(layer, kept)
        casts = kernels_for("fp8", x).cast(source, recipe.forward, True, keeps_cast)
        ctx.measures = casts.measures
        narrow: Any = adapter and adapter.narrow(source.x)
        term = (
            bias if narrow is None else torch.nn.functional.linear(narrow, adapter.factors[1], bias)
        )
        shape, matrix = (len(source.x), len(weight)), ctx.weights.of([weight]).rowwise
        y = _product(casts.rowwise, matrix, shape, term, weight, recipe.forward, True)
        needs_input = is_activated or adapter or (trains and not keeps_cast)
        cast = casts.columnwise[:2] if keeps_cast else (None, None)
        ctx.save_for_backward(weight, narrow, *cast, *(kept if needs_input else ()))
        if relay and not is_activated:
            relay.is_open = not (adapter or bias is not None or torch.is_anomaly_enabled())
        ranks = len(source.x) // max(x.shape[:-1].numel(), 1) or 1
        # No view, so that the caller may change it in place.
        y = y.view(ranks * len(x), *x.shape[1:-1], len(weight)).detach()
        return summed(y, layer)[0] if layer.parallel_mode == "row" else y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        refuse_a_second_derivative()
        (weight, narrow, values, scales, *kept), layer = ctx.saved_tensors, ctx.layer
        for_x, for_weight, for_bias, for_inner_bias, for_down, for_up = ctx.needs_input_grad[:6]
        (recipe, _, relay), adapter, kernels = layer.fp8, ctx.adapter, kernels_for("fp8", dy)
        dy, _ = gathered(dy, layer, "row")
        upstream, for_inputs = Source(rows := dy.flatten(0, -2)), for_x or for_inner_bias
        if relay and relay.gradient and not _is_activated(layer):
            upstream, relay.gradient = relay.gradient, None
        dx: Any = None
        source = gathering = summing = of_weight = of_down = of_up = None

        if for_down or (for_weight and values is None):
            source, gathering = _input(layer, kept, async_op=True)
        if for_inputs or for_weight:
            casts = kernels.cast(upstream, recipe.backward, for_inputs, for_weight)
        d_narrow = adapter and adapter.narrow_gradient(rows)
        if for_inputs:
            term = adapter and adapter.dropout(d_narrow @ adapter.factors[0])
            shape, matrix = (len(rows), weight.size(1)), ctx.weights.of([weight]).columnwise
            dx = _product(casts.rowwise, matrix, shape, term, weight, recipe.backward, False)
            dx = dx.view(*dy.shape[:-1], weight.size(1))
            dx = (
                _through_activation(dx, layer, kept, for_inner_bias) if _is_activated(layer) else dx
            )
        if gathering is not None:
            gathering.wait()
        if for_x and layer.parallel_mode == "column":
            dx, summing = summed(dx, layer, async_op=True)  # beside the weight's GEMM
        if for_weight:
            inputs = Operand(values, scales)
            if values is None:
                inputs = kernels.cast(source, recipe.forward, False, True, ctx.measures).columnwise
            of_weight = _weight_gradient(casts.columnwise, inputs, layer, recipe.backward)
        if for_up:
            of_up = adapter.factor_gradient(1, narrow, rows)
        if source and for_down:
            of_down = adapter.factor_gradient(0, adapter.dropout(source.x), d_narrow)
        if summing is not None:
            summing.wait()
        of_bias = rows.sum(0) if for_bias else None
        of_inner_bias = dx.flatten(0, -2).sum(0) if for_inner_bias else None
        return dx, of_weight, of_bias, of_inner_bias, of_down, of_up, None, None, None


_apply = bare_apply(Fp8Function)


def _is_activated(layer: Linear) -> bool:
    return isinstance(layer.before, InputActivation)


def _input(layer: Linear, kept: Any, async_op: bool = False) -> tuple[Source, Any]:
    """The GEMM's, and the gather to wait for."""
    (x, *more), before = kept, layer.before
    is_written = layer.adapter or gathers(layer, "column")
    if isinstance(before, InputNorm):
        if not is_written:
            return Source(x.flatten(0, -2), before.options, None, *more), None
        x = kernels_for("norm", x).norm(*kept, before.options)
    elif isinstance(before, InputActivation):
        if not is_written:
            return Source(x.flatten(0, -2), None, before.options, bias=more[0]), None
        x = kernels_for("activation", x).activate(*kept, before.options)
    x, gathering = gathered(x, layer, "column", async_op)
    return Source(x.flatten(0, -2)), gathering


def _product(
    a: Operand,
    b: Operand,
    shape: tuple[int, int],
    term: Tensor | None,
    like: Tensor,
    scaling: Scaling,
    is_forward: bool,
) -> Tensor:
    """The term joins the sum before it is rounded."""
    padded = like.new_empty(len(a.values), shape[1])
    if term is not None:
        padded[: shape[0]] = term
    is_fast = is_forward and not scaling.by_block  # as in Transformer Engine
    kernels_for("fp8", like).gemm(a, b, padded, scaling, term is not None, is_fast)
    return padded[: shape[0]]


def _through_activation(dy: Tensor, layer: Any, kept: Any, is_read: bool) -> Any:
    (x, bias), options, relay = kept, layer.before.options, layer.fp8.relay
    if is_read or dy.size(-1) % BLOCK or not (relay and relay.is_open):
        return kernels_for("activation", x).activate_backward(x, bias, dy, options, False)[0]
    relay.gradient = Source(x.flatten(0, -2), None, options, None, bias, dy.flatten(0, -2))
    return dy.new_full((), torch.nan).expand(x.shape)  # so that no reader could go unnoticed


def _weight_gradient(dy: Operand, x: Operand, layer: Linear, scaling: Scaling) -> Tensor | None:
    weight, gemm = layer.weight, kernels_for("fp8", layer.weight).gemm
    main_grad = main_grad_of(weight, True) if layer.accumulation_fusion else None
    if main_grad is not None and not main_grad.data_ptr() % 16:
        gemm(dy, x, main_grad, scaling, True, False)
    else:
        gradient = (weight if main_grad is None else main_grad).new_empty(weight.shape)
        gemm(dy, x, gradient, scaling, False, False)
        if main_grad is None:
            return gradient
        main_grad += gradient
    return placeholders([weight], fusion=True)[0]
