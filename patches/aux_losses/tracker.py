"""Megatron's tracker as a mapping of names to dicts, whether the release has a dict or a class."""

import collections
import importlib
import sys
from collections.abc import Callable, Iterator, MutableMapping
from types import ModuleType
from typing import Any

from ..._engine import Record

Entry = dict[str, Any]
Entries = MutableMapping[str, Entry]

LOGGING = "megatron.core.transformer.moe.moe_logging"
UTILS = "megatron.core.transformer.moe.moe_utils"


def is_dict() -> bool:
    return LOGGING not in sys.modules  # which moe_utils imports, where it exists


def current() -> Entries:
    utils = sys.modules.get(UTILS) or importlib.import_module(UTILS)
    if is_dict():
        return utils.get_moe_layer_wise_logging_tracker()
    return EntriesOf(sys.modules[LOGGING].get_moe_metrics_tracker())


def new_entry(values: Any) -> Entry:
    flag = {"reduce_group_has_dp": False} if is_dict() else {"needs_dp_avg": True}
    return {"values": values, "reduce_group": None, "avg_group": None, **flag}


def averages_over_dp(entry: Entry) -> bool:
    return bool(entry.get("needs_dp_avg", True) and not entry.get("reduce_group_has_dp"))


class EntriesOf(Entries):
    """A MoEMetricsTracker. Each dict is its entry's own `__dict__`, so writes reach the entry."""

    def __init__(self, tracker: Any) -> None:
        self._metrics = tracker.metrics

    def __getitem__(self, name: str) -> Entry:
        return vars(self._metrics[name])

    def __setitem__(self, name: str, fields: Entry) -> None:
        entry = sys.modules[LOGGING].MetricEntry(values=None)
        entry.__dict__ = fields
        self._metrics[name] = entry

    def __delitem__(self, name: str) -> None:
        del self._metrics[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._metrics)

    def __len__(self) -> int:
        return len(self._metrics)


class _Live(collections.UserDict[str, Entry]):
    """Finds the tracker at each use: it is imported later, and may be replaced."""

    data = property(lambda self: current())  # type: ignore[assignment]

    def __init__(self) -> None:
        pass

    def __iter__(self) -> Iterator[str]:
        return iter(list(self.data))  # a copy, so that a loop may delete

    def __repr__(self) -> str:
        return repr(dict(self))


_LIVE = _Live()


def mapping(parallel_state: ModuleType, record: Record) -> Entries:
    return _LIVE


def getter(parallel_state: ModuleType, record: Record) -> Callable[[], Entries]:
    def get_moe_layer_wise_logging_tracker() -> Entries:
        """The aux-loss tracker, as a live mapping: `tracker[name]["values"]`."""
        return _LIVE

    return get_moe_layer_wise_logging_tracker
