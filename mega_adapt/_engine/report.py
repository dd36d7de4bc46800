"""What is active: the status table, and the one line at start-up."""

import dataclasses
import itertools
import os
import sys
from typing import Any

from ..version import __version__
from . import lookup
from .patch import RECORDS, Record

_HEADINGS = ("feature", "target", "state", "ran", "reason")
_MOST_ROWS_ALIKE = 5

_announced = False

_Namespaces = dict[str, dict[str, Any]]


@dataclasses.dataclass(frozen=True)
class Row:
    feature: str
    target: str
    state: str
    ran: bool
    reason: str
    verified: str = ""


class Status(tuple[Row, ...]):
    """A row per patch. It prints as a table."""

    def __repr__(self) -> str:
        lines: list[tuple[str, ...]] = [_HEADINGS]
        for (feature, state, reason), alike in itertools.groupby(
            self, lambda row: (row.feature, row.state, row.reason)
        ):
            rows = list(alike)
            if feature == "cpu" and len(rows) > _MOST_ROWS_ALIKE:
                ran = any(row.ran for row in rows)
                rows = [Row(feature, f"({len(rows)} targets)", state, ran, reason)]
            lines += [(feature, r.target, state, "yes" if r.ran else "no", reason) for r in rows]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        table = ["  ".join(map(str.ljust, line, widths)).rstrip() for line in lines]
        verified = [f"verified {row.target}: {row.verified}" for row in self if row.verified]
        return "\n".join(table + verified)


def status() -> Status:
    """A row per patch: its feature, target and state, whether it ran, and why stock was used."""
    namespaces = lookup.loaded_namespaces()
    rows = (_row(record, namespaces) for record in RECORDS.values())
    # The start-up check is no feature, and is shown only if something is wrong with it.
    return Status(r for r in rows if r.feature != "startup" or r.state not in ("active", "waiting"))


def _row(record: Record, namespaces: _Namespaces) -> Row:
    state, cause = _state(record, namespaces)
    reason = "; ".join(filter(None, [cause, *record.reasons]))
    verified = record.findings.summary()
    return Row(record.feature.name, record.target, state, record.ran, reason, verified)


def _state(record: Record, namespaces: _Namespaces) -> tuple[str, str]:
    if record.aside:
        return "displaced", record.aside
    if not record.enabled:
        return "disabled", ""
    if record.failure:
        return "failed", record.failure
    if record.home is None:
        return ("absent", "not in this install") if record.absent else ("waiting", "")
    displacement = _displacement(record, record.home, namespaces)
    return ("displaced", displacement) if displacement else ("active", "")


def _displacement(record: Record, home: str, namespaces: _Namespaces) -> str:
    name = record.patch.name
    found = {home: lookup.attribute(sys.modules.get(home), name)}
    # A library may replace only the copy that a caller imported. An added name has namesakes.
    if record.feature.swaps and not record.patch.adds:
        for module, namespace in namespaces.items():
            if name in namespace and lookup.package_of(module) == lookup.package_of(home):
                found[module] = namespace[name]
    ours = [other.installed for other in RECORDS.values() if other.installed is not None]
    for module, value in found.items():
        if record.installed is None or not any(value is installed for installed in ours):
            author = getattr(value, "__globals__", {}).get("__name__", type(value).__module__)
            return f"{module}:{name} was replaced by {author}"
    return ""


def announce() -> None:
    """Prints the line on rank 0, once."""
    global _announced
    if _announced:
        return
    _announced = True
    distributed = sys.modules.get("torch.distributed")
    if distributed is not None and distributed.is_initialized():
        first = distributed.get_rank() == 0
    else:
        first = os.environ.get("RANK", "0") == "0"
    if first:
        print(summary(), file=sys.stderr, flush=True)


def summary() -> str:
    from ..patches._megatron.release import megatron_release  # the patches import this module

    states: dict[str, set[str]] = {}
    for row in status():
        # Our own waiting patches have been checked, and will apply; a user's may never.
        settled = row.state == "absent" or (row.state == "waiting" and row.feature != "user")
        states.setdefault(row.feature, set()).add("active" if settled else row.state)
    parts = [
        f"{feature} {' and '.join(sorted(found))}"
        for feature, found in states.items()
        if (feature, found) != ("cpu", {"disabled"})
    ]
    return f"mega_adapt {__version__} on {megatron_release()}: {', '.join(parts)}"
