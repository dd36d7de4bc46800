"""Runs a linear module as our op, if we can read it."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._engine import PatchError, Record
from ..._engine.stock import STOCK
from ...kernels.activation import in_torch as activation_twin
from ...kernels.norm import in_torch as norm_twin
from ...ops._device import why_unsupported
from ...ops.activation import why_no_activation
from ...ops.linear.adapter import why_two_passes
from ...ops.linear.description import Adapter, Fp8, InputActivation, InputNorm, Linear
from ...ops.linear.op import linear
from ...ops.norm import why_no_norm
from . import bypass, fp8, verify
from .adapters import AGREED, record_of
from .linears import Reading, is_stand_in, read_linear, stand_in_for
from .tape import NO_SLOT, Slot


class Projected(NamedTuple):
    output: Tensor
    bias: Tensor | None  # for the caller to add
    residual: Tensor  # the input again, by the cheapest way for its gradient


def run_linear(
    record: Record,
    module: Any,
    x: Tensor,
    slot: Slot = NO_SLOT,
    before: Any = None,
    norm: Any = None,
) -> Projected | None:
    """None if the module must be called. `norm` is the module that `before` was read from."""
    lora = record_of(module)
    found: Any = read_linear(module, is_called=record is lora)
    reason = found if isinstance(found, str) else why_unfit(found.layer, x, before)
    if lora is not None:
        reason = reason or _why_not_agreed(module, found)
    if record is not lora:
        record.note(reason, kind="a linear layer runs its own code")
    elif reason:
        refuse_to_leave_alone(record, module, reason)
    if lora is not None and (record is lora or not reason):  # or its forward will ask again
        lora.takes(reason)
    if reason:
        return None
    base = found.modules[0]
    if found.layer.fp8:  # Transformer Engine's
        recipe = found.layer.fp8.recipe
        fp8.record().note()
    else:
        recipe = base.config.fp8 and is_stand_in(base) and fp8.recipe_for(base)
    if lora is not None and not recipe and (slower := why_two_passes(x, found.layer)):
        lora.note(slower, warn=False, kind="the adapter's product has a pass of its own")
    layer = found.layer if before is None else found.layer._replace(before=before)
    if recipe:
        keeps_cast = slot.part not in slot.tape.wanted  # a tape keeps only what it has room for
        layer = layer._replace(fp8=Fp8(recipe, keeps_cast, slot.relay))
    if norm is not None:
        bypass.wait_for_weights([norm])
    stand_in_for(found.modules)
    if verify.is_due(lora or record, module):
        _verify(fp8.record() if layer.fp8 else lora or record, x, layer)
    if isinstance(before, InputActivation):

        def activated(x: Tensor, bias: Tensor | None) -> Tensor:
            return linear(x, layer._replace(before=before._replace(bias=bias)))[0]

        return Projected(slot.tape.run(slot.part, activated, x, before.bias), found.bias, x)
    output, residual = slot.tape.run(slot.part, lambda x: linear(x, layer), x)
    return Projected(output, found.bias, residual)


def refuse_to_leave_alone(record: Record, wrapper: Any, reason: str) -> None:
    """The trainer's collectives would wait for ranks that make ours."""
    if AGREED.get(wrapper) and record.enabled and not STOCK.blocks:
        raise PatchError(
            f"The other tensor-parallel ranks expect to fuse an adapter, but {reason}. Make that "
            "change before the model's forward pass, or set MEGA_ADAPT_DISABLE=lora."
        )


def _why_not_agreed(wrapper: Any, found: Reading) -> str | None:
    """An adapter's collectives are not the trainer's, so all ranks fuse it or none does."""
    if found.layer.parallel_mode is None or AGREED.get(wrapper):
        return None
    return "the tensor-parallel ranks have not all said that they can fuse it"


def why_unfit(layer: Linear, x: Tensor, before: Any = None) -> str | None:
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
    scale, factors = 0.0, [None, None]
    if (adapter := layer.adapter) is not None:
        scale, factors = adapter.scale, _whole_factors(adapter, layer)

    def ours(x: Tensor, weight: Tensor, bias: Any, down: Any, up: Any, *more: Any) -> Tensor:
        own = Linear(weight, bias, before and type(before)(*more, before.options))
        own = own._replace(fp8=layer.fp8 and Fp8(layer.fp8.recipe))
        return linear(x, own._replace(adapter=adapter and Adapter(down, up, scale)))[0]

    def in_torch(x: Tensor, weight: Tensor, bias: Any, down: Any, up: Any, *more: Any) -> Tensor:
        twin: Any = norm_twin.norm if isinstance(before, InputNorm) else activation_twin.activate
        x = twin(x, *more, before.options) if before else x
        y = F.linear(x, weight, bias)
        return y if adapter is None else y + F.linear(F.linear(x, down) * scale, up)

    tensors = x, layer.weight, layer.bias, *factors, *(before or ())[:-1]
    verify.compare(record, ours, in_torch, tensors, at_least=fp8.TOLERANCE if layer.fp8 else 0)


def _whole_factors(adapter: Adapter, layer: Linear) -> list[Any]:
    """Copies of this rank's shard stand for the others'."""
    down, up = adapter.down.detach(), adapter.up.detach()
    return [down.repeat(up.size(1) // len(down), 1), up.repeat(len(layer.weight) // len(up), 1)]
