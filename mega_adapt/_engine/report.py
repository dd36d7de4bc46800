"""What is active: a line per feature, a row per patch, and the one line at start-up."""

import dataclasses
import os
import sys
import textwrap

from . import owner
from .process import PROCESS, STARTUP, USER
from .record import Record
from .release import installed_stack, versions

WIDTH = 100
_HEADINGS = ("feature", "target", "state", "ran", "reason")


@dataclasses.dataclass(frozen=True)
class Row:
    feature: str
    target: str
    state: str
    ran: bool
    reason: str
    verified: str = ""


class Status(tuple[Row, ...]):
    """A row per patch. It prints as a line per feature."""

    def __repr__(self) -> str:
        by_feature = _by_feature(self)
        indent = max(map(len, by_feature), default=0) + 2
        lines = [f"{versions()}, {installed_stack()}"]
        for feature, rows in by_feature.items():
            text = f"{feature:{indent}}{_in_words(rows)}"
            lines.append(textwrap.fill(text, WIDTH, subsequent_indent=" " * indent))
        return "\n".join(lines)

    def table(self) -> str:
        """Every row, in columns."""
        cells = [(r.feature, r.target, r.state, "yes" if r.ran else "no", r.reason) for r in self]
        widths = [max(map(len, column)) for column in zip(_HEADINGS, *cells, strict=True)]
        lines = ["  ".join(map(str.ljust, line, widths)).rstrip() for line in (_HEADINGS, *cells)]
        return "\n".join(lines + [f"verified {r.target}: {r.verified}" for r in self if r.verified])


def status() -> Status:
    """A row per patch: its feature, target and state, whether it ran, and why stock was used."""
    lost = owner.displacements(PROCESS.records)
    rows = (
        _row(record, lost.get(record, "")) for record in PROCESS.records if not record.is_dormant
    )
    # The start-up check is no feature, and is shown only if something is wrong with it.
    return Status(r for r in rows if r.feature != STARTUP or r.state in ("failed", "displaced"))


def _row(record: Record, displacement: str) -> Row:
    if not record.feature.on:
        state, cause = "disabled", ""
    elif record.failure:
        state, cause = "failed", record.failure
    elif record.left_alone:
        state, cause = "skipped", f"{record.patch.name} is left alone: {record.left_alone}"
    elif record.absent:
        state, cause = "absent", "not in this install"
    elif displacement or not record.enabled:
        state, cause = "displaced", displacement if record.enabled else record.feature.aside
    else:
        state, cause = "active" if record.home else "waiting", ""
    reason = "; ".join(filter(None, [cause, *record.reasons]))
    verified = record.findings.summary()
    return Row(record.feature.name, record.target, state, record.ran, reason, verified)


def _by_feature(rows: Status) -> dict[str, list[Row]]:
    features = dict.fromkeys(row.feature for row in rows)
    return {feature: [row for row in rows if row.feature == feature] for feature in features}


def _in_words(rows: list[Row]) -> str:
    states = {row.state for row in rows}
    if states == {"disabled"}:
        return "off"
    condition = next((state for state in ("failed", "displaced") if state in states), "on")
    use = "ran" if any(row.ran for row in rows) else "has not run"
    reasons = [part for row in rows if row.state != "absent" for part in row.reason.split("; ")]
    verified = [f"verified: {row.verified}" for row in rows if row.verified]
    return "; ".join(dict.fromkeys(filter(None, [f"{condition}, {use}", *reasons, *verified])))


def announce(ranks: int = 1) -> None:
    """Prints on rank 0, once, which features are active. `ranks` are known to have the same."""
    if PROCESS.announced:
        return
    PROCESS.announced = True
    distributed = sys.modules.get("torch.distributed")
    in_job = distributed is not None and distributed.is_initialized()
    if str(distributed.get_rank() if distributed and in_job else os.environ.get("RANK", 0)) != "0":
        return
    unasked = {feature.name for feature in PROCESS.features if feature.opt_in and not feature.on}
    parts = []
    for feature, rows in _by_feature(status()).items():
        # Our own waiting patches have been checked, and will apply; a user's may never.
        settled = {"absent"} if feature == USER else {"absent", "waiting"}
        states = {"active" if row.state in settled else row.state for row in rows}
        if feature not in unasked:
            parts.append(f"{feature} {' and '.join(sorted(states))}")
    where = f", on all {ranks} ranks" if ranks > 1 else ""
    print(f"{versions()}{where}: {', '.join(parts)}", file=sys.stderr, flush=True)
