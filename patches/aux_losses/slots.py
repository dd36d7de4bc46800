"""A loss's `values`, and a kept view of each layer's slot: making one costs more than the add."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...kernels.internals import set_grad_enabled
from . import tracker
from .architecture import SEEN

# `values` is the start of a buffer this long, so it can grow at the address a CUDA graph holds.
_ROOM = 1024

Adder = Callable[[Tensor], None]

# By name: the `values` that they add to, and an adder for each layer number.
ADDERS: dict[str, tuple[Tensor, dict[int, Adder]]] = {}


def zeros(shape: tuple[int, ...], device: Any, dtype: torch.dtype | None = None) -> Tensor:
    if len(shape) != 1 or shape[0] > _ROOM:
        return torch.zeros(shape, device=device, dtype=dtype)
    return torch.zeros(_ROOM, device=device, dtype=dtype).resize_(shape)


def lengthen(entry: tracker.Entry, name: str, layers: int) -> None:
    old = entry["values"]
    _refuse_in_a_capture(name, old)
    length, size = len(old), old.element_size()
    has_room = old.dim() == 1 and old._base is None and layers <= _ROOM
    recorded_into = name in ADDERS and ADDERS.pop(name)[0] is old
    if has_room and old.untyped_storage().nbytes() == _ROOM * size:
        old.resize_(layers)[length:].zero_()
        return
    entry["values"] = zeros((layers, *old.shape[1:]), old.device, old.dtype)
    entry["values"][:length] = old
    if recorded_into:  # perhaps by a CUDA graph, which will go on doing so
        entry["values"].outgrown = [*getattr(old, "outgrown", ()), old.zero_()]


def collect_outgrown(values: Tensor) -> None:
    for old in getattr(values, "outgrown", ()):
        values[: len(old)] += old
        old.zero_()


def adder_for(
    entries: tracker.Entries, name: str, value: Any, layer_number: Any, layers: int
) -> Adder:
    """Makes the layer's adder, and the entry too if it is new."""
    if not isinstance(value, Tensor):
        raise TypeError(f"The value of {name!r} must be a tensor, not a {type(value).__name__}.")
    number = operator.index(layer_number)
    if not entries:
        SEEN.agreed = None  # an emptied tracker may serve another model
    if name not in entries:
        _refuse_in_a_capture(name, value)
        entries[name] = tracker.new_entry(zeros((layers,), value.device))
    entry = entries[name]
    if len(entry["values"]) < layers:
        lengthen(entry, name, layers)
    values = entry["values"]
    if not -len(values) < number <= len(values):
        raise IndexError(
            f"Cannot record {name!r} for layer {number}: the tracker has {len(values)} layers. "
            "layer_number counts from 1, and num_layers covers every stage and the MTP layers."
        )
    if name not in ADDERS or ADDERS[name][0] is not values:
        ADDERS[name] = values, {}
    ADDERS[name][1][number] = add = functools.partial(_add, values[number - 1].detach())
    return add


def _add(slot: Tensor, value: Tensor) -> None:
    tracking = torch.is_grad_enabled()
    set_grad_enabled(False)  # cheaper than no_grad() or detach()
    try:
        slot.add_(value)
    finally:
        set_grad_enabled(tracking)


def _refuse_in_a_capture(name: str, tensor: Tensor) -> None:
    if _is_captured(tensor):
        raise RuntimeError(
            f"The aux loss {name!r} needs a new or longer entry during a CUDA graph's capture, so "
            "each replay would reset it. Run one step before the capture."
        )


def _is_captured(tensor: Tensor) -> bool:
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()
