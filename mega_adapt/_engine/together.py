"""Some patches make collectives of their own, so no rank may lose one while the others keep it."""

import operator
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import torch.distributed as dist

from . import lookup, owner
from .patch import PatchError
from .process import PROCESS
from .record import Record
from .store import meet

PATIENCE_SECONDS = 120

Place = tuple[Record, Mapping[str, Any], str]


class Watch:
    """Every name that holds such a patch. It is current while they hold the very same objects."""

    def __init__(self) -> None:
        self.modules = len(sys.modules)
        self.places = [place for record in PROCESS.records for place in _places_of(record)]
        self.getters = [namespace.get for _, namespace, _ in self.places]
        self.names = [name for _, _, name in self.places]
        self.values = list(map(operator.call, self.getters, self.names))
        self.lost = [
            record
            for (record, _, _), value in zip(self.places, self.values, strict=True)
            if _is_lost(record, value)
        ]
        self.methods = {r.patch.name: r for r, _, _ in self.places if "." in r.patch.name}

    def is_current(self) -> bool:
        now = map(operator.call, self.getters, self.names)
        return self.modules == len(sys.modules) and all(map(operator.is_, now, self.values))


def require_together(model: Any, groups: Any) -> None:
    """A rank that has lost one waits for its groups to say the same. The others do nothing."""
    if PROCESS.watch is None or not PROCESS.watch.is_current():
        PROCESS.watch = Watch()
    for record in *PROCESS.watch.lost, *_lost_on(model, PROCESS.watch.methods):
        for name in record.patch.together if record.feature.on else ():
            topic, group = f"{record.target}/{name}", getattr(groups, name, None)
            if group is None or topic in PROCESS.lost_together:
                continue
            if meet(topic, None, dist.get_process_group_ranks(group), PATIENCE_SECONDS) is None:
                raise PatchError(
                    f"{record.patch.name} was replaced on rank {dist.get_rank()} and not on every "
                    f"rank of its {name} group, so the job would hang. Replace it on all of them, "
                    f"call the original, or set MEGA_ADAPT_DISABLE={record.feature.name}."
                )
            PROCESS.lost_together.add(topic)


def _places_of(record: Record) -> Iterator[Place]:
    if not (record.patch.together and record.installed and record.home):
        return
    holder, _, name = record.name.rpartition(".")
    if holder:
        yield record, vars(lookup.attribute(sys.modules[record.home], holder)), name
        return
    for module, namespace in lookup.loaded_namespaces(lookup.package_of(record.home)).items():
        # Its callers import it by name. A package's attribute may be a module of that name.
        if callable(namespace.get(name)) and lookup.project(module) == lookup.project(record.home):
            yield record, namespace, name


def _is_lost(record: Record, value: Any) -> bool:
    ours = getattr(record.installed, "__func__", record.installed)
    if owner.calls(getattr(value, "__func__", value), ours, depth=8):
        return False
    namesake = value is not ours and getattr(value, "__module__", None) != record.home
    author = lookup.project(owner.author(value))
    return not (namesake and author in ("torch", lookup.project(record.home or "")))


def _lost_on(model: Any, methods: Mapping[str, Record]) -> Iterator[Record]:
    for target, record in methods.items():
        holder, _, name = target.rpartition(".")
        own = vars(model).get(name)
        if own and any(cls.__name__ == holder for cls in type(model).__mro__):
            yield from [record] * _is_lost(record, own)
