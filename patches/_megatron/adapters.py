"""Reads the trainers' LoRA modules: Megatron-Bridge's, which verl uses too, and ms-swift's."""

import functools
import weakref
from collections.abc import Sequence
from types import FunctionType, MethodType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from ..._engine import Record, feature_named, owner
from ..._engine.fingerprint import fingerprint
from ..._engine.stock import STOCK
from ...kernels.internals import own_parameters
from . import bypass
from .norms import are_whole

BRIDGE, SWIFT = "megatron.bridge.peft.lora_layers", "mcore_bridge.tuners.lora"
_WRAPPERS = {(BRIDGE, "LoRALinear"), (SWIFT, "LoraParallelLinear")}
_BRIDGES_ADAPTERS = "ParallelLinearAdapter", "GroupedExpertLinearAdapter"
_UTILS = "megatron.bridge.peft.utils"
_FACTORS = {
    *("ColumnParallelLinear", "RowParallelLinear"),
    *("TELinear", "TEColumnParallelLinear", "TERowParallelLinear"),
    *("TEGroupedLinear", "TEColumnParallelGroupedLinear", "TERowParallelGroupedLinear"),
}
_MOVER = "swift.tuners.peft", "keep_device_forward"
_MOVERS_FINGERPRINTS = ("7fec3124",)  # ms-swift 4.6.0

# Under tensor parallelism: whether every rank could read this wrapper, when its block last began.
AGREED = weakref.WeakKeyDictionary[Module, bool]()


class Adapted(NamedTuple):
    base: Any  # the frozen layer
    down: Sequence[Tensor] = ()  # none while the adapter is off or merged
    up: Sequence[Tensor] = ()
    scale: float = 1.0
    dropout: float = 0.0
    modules: Sequence[Module] = ()  # all that the wrapper would call, but for the base


def record_of(module: Any) -> Record | None:
    """That of the feature `lora`, if the module is a wrapper that it knows."""
    kind = type(module)
    if (kind.__module__, kind.__name__) not in _WRAPPERS:
        return None
    return feature_named("lora").record(f"{kind.__name__}.forward")


def read_adapted(wrapper: Any, record: Record, is_called: bool = False) -> Adapted | str:
    """If the wrapper `is_called`, its own hooks and patches have run."""
    if not record.enabled or STOCK.blocks:
        return "the feature lora is off"
    if record.installed is None:
        return record.left_alone or f"{record.patch.name} was replaced"
    kind = type(wrapper)
    if not is_called:
        if kind.forward is not record.installed or kind.__call__ is not Module.__call__:
            return f"{record.patch.name} was replaced"
        if reason := _why_changed(wrapper):
            return reason
    read = _read_bridges if kind.__module__ == BRIDGE else _read_swifts
    return bypass.why_not_helpers(record) or read(wrapper)


def _read_bridges(wrapper: Any) -> Adapted | str:
    if not wrapper._adapter_enabled:
        return Adapted(wrapper.to_wrap)
    adapter = wrapper.adapter
    if type(adapter).__module__ != _UTILS or type(adapter).__name__ not in _BRIDGES_ADAPTERS:
        return f"we do not know the adapter {type(adapter).__name__}"
    if type(adapter.activation) is not torch.nn.Identity:
        return "the adapter has an activation"
    if adapter.dropout_position != "pre" and getattr(adapter.dropout, "p", 0):
        return "the adapter's dropout comes after it"
    factors, scale = (adapter.linear_in, adapter.linear_out), adapter.alpha / adapter.dim
    found = _why_changed(adapter) or bypass.why_hooked([adapter.activation])
    return found or _read(wrapper.to_wrap, factors, scale, adapter.dropout, adapter)


def _read_swifts(wrapper: Any) -> Adapted | str:
    if wrapper.disable_adapters and wrapper.merged:
        return "the adapter is about to unmerge itself"
    names = [name for name in wrapper.active_adapters if name in wrapper.lora_A]
    if wrapper.disable_adapters or wrapper.merged or not names:
        return Adapted(wrapper.base_layer)
    name, *others = names
    if others:
        return "several adapters are active"
    factors = wrapper.lora_A[name], wrapper.lora_B[name]
    return _read(wrapper.base_layer, factors, wrapper.scaling[name], wrapper.lora_dropout[name])


def _read(base: Any, factors: Any, scale: float, dropout: Any, *others: Any) -> Adapted | str:
    if type(dropout) not in (torch.nn.Dropout, torch.nn.Identity):
        return f"the adapter's dropout is a {type(dropout).__name__}"
    weights = []
    for module in factors:
        if type(module).__module__ == _UTILS:  # it only holds all experts' matrices
            reason = _why_changed(module)
        else:
            judged = ("forward",) if _only_moves_its_input(module) else ()
            reason = bypass.why_other_class(module, _FACTORS)
            reason = reason or bypass.why_not_modules([module], judged=judged)
        held = {name: each for name, each in own_parameters(module).items() if each is not None}
        if reason or not held or not all(name.startswith("weight") for name in held):
            return reason or "the adapter has a bias, or computed weights"
        if not are_whole(module, *held.values()):
            return "the adapter's weights are sharded further, or quantised"
        weights.append(list(held.values()))
    if weights[0][0].device != weights[1][0].device:
        return "the adapter's factors are on different devices"
    probability = getattr(dropout, "p", 0.0) * dropout.training
    if probability and weights[0][0].is_cuda and torch.cuda.is_current_stream_capturing():
        return "the adapter has dropout, inside a CUDA graph"
    found = Adapted(base, weights[0], weights[1], float(scale), probability, (*factors, *others))
    return bypass.why_not_modules([dropout]) or found


def _only_moves_its_input(factor: Any) -> bool:
    """ms-swift gives each factor a `forward` that first moves the input to the weight's device."""
    kind: Any = type(factor)
    outer, inner = vars(factor).get("forward"), vars(factor).get("forward_origin")
    if type(outer) is not MethodType or type(inner) is not MethodType:
        return False
    is_own = outer.__self__ is factor is inner.__self__ and inner.__func__ is kind.forward
    return is_own and type(outer.__func__) is FunctionType and _is_mover(outer.__func__)


@functools.cache  # a fingerprint reads the file
def _is_mover(function: FunctionType) -> bool:
    is_named_so = (owner.written_in(function), function.__code__.co_name) == _MOVER
    return is_named_so and fingerprint(*_MOVER, ()) in _MOVERS_FINGERPRINTS


@functools.cache
def _methods() -> frozenset[str]:
    calls = (call for patch in feature_named("lora").patches for call in patch.calls)
    return frozenset(call.rpartition(".")[2] for call in calls)


def _why_changed(module: Any) -> str | None:
    if not vars(module).keys().isdisjoint(_methods()):
        return f"a method was replaced on this {type(module).__name__}"
    return bypass.why_hooked([module])
