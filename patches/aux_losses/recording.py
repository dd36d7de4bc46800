"""Recording a loss: one addition.

It runs for each layer, loss and microbatch, and all its time is the host's. So it is kept flat.
"""

import inspect
import sys
from collections.abc import Callable
from typing import Any

from torch.compiler import is_dynamo_compiling

from ..._engine import Record
from . import slots, tracker
from .architecture import BY_HAND, ROUTER_LOSSES, SEEN
from .slots import ADDERS

_UNKNOWN = "the call sets an argument that we do not implement"


def of_class(original: Callable[..., None], record: Record) -> Callable[..., None]:
    is_ours = record.takes

    def record_loss(
        self: Any,
        name: str,
        value: Any,
        layer_number: int | None,
        num_layers: int,
        reduce_group: Any = None,
        avg_group: Any = None,
        needs_dp_avg: bool = True,
        *more: Any,
        **unknown: Any,
    ) -> None:
        # The compiler needs no kept views, and would take them for inputs that alias each other.
        if layer_number is None or more or unknown or is_dynamo_compiling() or not is_ours():
            if more or unknown:
                record.takes(_UNKNOWN)
            given = name, value, layer_number, num_layers, reduce_group, avg_group, needs_dp_avg
            return original(self, *given, *more, **unknown)
        try:
            entry = self._metrics[name]
            values, adders = ADDERS[name]
            add = adders[layer_number] if values is entry.values else None
        except KeyError:
            add = None
        if add is None:
            add = slots.adder_for(tracker.EntriesOf(self), name, value, layer_number, num_layers)
            entry = self._metrics[name]
        add(value)
        entry.reduce_group = reduce_group
        entry.avg_group = avg_group
        entry.needs_dp_avg = needs_dp_avg
        if name in ROUTER_LOSSES:
            SEEN.last = BY_HAND  # a router overwrites this as it returns

    return _in_place_of(original, record_loss)


def of_function(original: Callable[..., None], record: Record) -> Callable[..., None]:
    is_ours, is_dict = record.takes, tracker.is_dict()
    home = sys.modules[tracker.UTILS if is_dict else tracker.LOGGING]

    def save(
        name: str,
        loss: Any,
        layer_number: int | None,
        num_layers: int,
        reduce_group: Any = None,
        avg_group: Any = None,
        reduce_group_has_dp: bool = False,
        *more: Any,
        **unknown: Any,
    ) -> None:
        skipped = layer_number is None or more or unknown or is_dynamo_compiling() or not is_ours()
        # Where it only calls the class, it is deprecated. It warns at a name's first call.
        if skipped or not (is_dict or name in ADDERS):
            if more or unknown:
                record.takes(_UNKNOWN)
            given = name, loss, layer_number, num_layers, reduce_group, avg_group
            return original(*given, reduce_group_has_dp, *more, **unknown)
        if not is_dict:
            over_dp = not reduce_group_has_dp
            return home.get_moe_metrics_tracker().record(
                name, loss, layer_number, num_layers, reduce_group, avg_group, over_dp
            )
        entries = home.get_moe_layer_wise_logging_tracker()
        try:
            entry = entries[name]
            values, adders = ADDERS[name]
            add = adders[layer_number] if values is entry["values"] else None  # type: ignore[index]
        except KeyError:
            add = None
        if add is None:
            add = slots.adder_for(entries, name, loss, layer_number, num_layers)
            entry = entries[name]
        add(loss)
        entry["reduce_group"] = reduce_group
        entry["avg_group"] = avg_group
        entry["reduce_group_has_dp"] = reduce_group_has_dp
        if name in ROUTER_LOSSES:
            SEEN.last = BY_HAND

    return _in_place_of(original, save)


def _in_place_of(original: Callable[..., None], ours: Callable[..., None]) -> Callable[..., None]:
    """Does once what `Patch.needs` would do at every call."""

    def named(function: Callable[..., None]) -> list[tuple[str, Any]]:
        parameters = inspect.signature(function).parameters.values()
        return [(p.name, p.default) for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]

    expected = named(ours)
    if named(original)[: len(expected)] != expected:
        names = ", ".join(name for name, _ in expected)
        raise TypeError(f"it no longer begins with the parameters {names}, with their defaults")
    return ours
