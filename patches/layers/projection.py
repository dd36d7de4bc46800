"""One of a block's linear layers, with the norm or the activation before it.

It runs as our op if we can read the module, and otherwise the module is called. So a hook or an
adapter costs the user what that one layer would have saved.
"""

import functools
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._engine import Record
from ...kernels.activation import in_torch as activation_twin
from ...kernels.norm import in_torch as norm_twin
from ...ops._device import why_unsupported
from ...ops.activation import activate, why_no_activation
from ...ops.linear.description import InputActivation, InputNorm, Linear
from ...ops.linear.op import linear
from ...ops.norm import why_no_norm
from .._megatron import bypass, verify
from .._megatron.linears import read_linear, stand_in_for
from .._megatron.norms import are_absent, read_norm


class Projected(NamedTuple):
    output: Tensor
    bias: Tensor | None  # for the caller to add
    residual: Tensor  # the input again, by the cheapest way for its gradient


def project(record: Record, module: Any, x: Tensor, norm: Any = None) -> Projected:
    """`module(norm(x))`. Transformer Engine's layers have their norm inside, and none before."""
    found = read_linear(module)
    if are_absent(norm):
        return _run(record, module, found, x) or _called(module, x)
    if before := read_norm(norm):
        return _run(record, module, found, x, before, norm) or _called(module, norm(x), x)
    return project(record, module, norm(x))._replace(residual=x)


def activate_and_project(
    record: Record, module: Any, x: Tensor, before: InputActivation
) -> Projected:
    if fused := _run(record, module, read_linear(module), x, before):
        return fused
    ours, twin = (
        functools.partial(_activate, f, before) for f in (activate, activation_twin.activate)
    )
    if reason := why_no_activation(x, *before):  # a hook or an adapter has changed it
        record.note(f"torch used: {reason}")
        ours = twin
    elif verify.is_due(record, module):
        verify.compare(record, ours, twin, (x, before.bias))
    return _called(module, ours(x, before.bias))


def _called(module: Any, x: Tensor, residual: Tensor | None = None) -> Projected:
    output, bias = module(x)
    return Projected(output, bias, x if residual is None else residual)


def _activate(function: Any, before: InputActivation, x: Tensor, bias: Tensor | None) -> Any:
    return function(x, bias, before.options)


def _run(
    record: Record, module: Any, found: Any, x: Tensor, before: Any = None, norm: Any = None
) -> Projected | None:
    reason = found if isinstance(found, str) else _why_unfit(found[0], x, before)
    record.note(reason, kind="a linear layer runs its own code")
    if reason:
        return None
    layer, bias = found if before is None else (found[0]._replace(before=before), found[1])
    if norm is not None:
        bypass.wait_for_weights([norm])
    stand_in_for(module)
    if verify.is_due(record, module):
        _verify(record, x, layer)
    output, residual = linear(x, layer)
    return Projected(output, bias, residual)


def _why_unfit(layer: Linear, x: Tensor, before: Any) -> str | None:
    if before is not None and layer.before is not None:
        return "it has a norm of its own"
    before, width = before or layer.before, layer.weight.size(1)
    if reason := why_unsupported(x, layer.weight, layer.bias):
        return reason
    earlier: tuple[Any, ...] = (x,)
    if isinstance(before, InputNorm):
        reason, earlier = why_no_norm(x, *before[:2]), (x, *before[:2])
    elif isinstance(before, InputActivation):
        reason, width = why_no_activation(x, *before), width * (1 + before.options.gated)
        reason = reason or ("it is column-parallel" if layer.parallel_mode == "column" else None)
    if reason or x.dim() < 2 or (x.size(-1), x.dtype) != (width, layer.weight.dtype):
        return reason or "its input has another width or type than its weight"
    # Megatron's layers and Transformer Engine's then differ in the collectives that they skip.
    if layer.parallel_mode == "column" and torch.is_grad_enabled():
        trains = layer.weight.requires_grad or (layer.bias is not None and layer.bias.requires_grad)
        if trains and not any(each is not None and each.requires_grad for each in earlier):
            return "nothing before it trains"
    return None


def _verify(record: Record, x: Tensor, layer: Linear) -> None:
    """On this rank's shard alone, against torch and the kernels' twins."""
    before: Any = layer.before

    def ours(x: Tensor, weight: Tensor, bias: Any, *more: Any) -> Tensor:
        return linear(x, Linear(weight, bias, before and type(before)(*more, before.options)))[0]

    def in_torch(x: Tensor, weight: Tensor, bias: Any, *more: Any) -> Tensor:
        twin: Any = norm_twin.norm if isinstance(before, InputNorm) else activation_twin.activate
        return F.linear(twin(x, *more, before.options) if before else x, weight, bias)

    verify.compare(record, ours, in_torch, (x, layer.weight, layer.bias, *(before or ())[:-1]))
