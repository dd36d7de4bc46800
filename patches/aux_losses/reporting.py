"""Reporting: we agree, reduce and count the layers. Megatron's own code then logs."""

import contextvars
import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch.distributed as dist

from ..._engine import Record
from . import architecture, divisor, exchange, process_groups, reducing, tracker

Reduce = Callable[[], None]

# The divisor depends on the agreement, so a report makes it before the original comes to reduce.
_prepared: contextvars.ContextVar[Reduce | None] = contextvars.ContextVar("prepared", default=None)


def of_class(original: Callable[..., str], record: Record) -> Callable[..., str]:
    def report(**call: Any) -> str:
        names = [names] if isinstance(names := call["track_names"], str) else names
        return _report(original, record, call, tracker.EntriesOf(call["self"]), names)

    return report


def of_dict(original: Callable[..., Any], record: Record) -> Callable[..., Any]:
    def track_moe_metrics(**call: Any) -> Any:
        # It logs every entry, whatever `track_names` says, so every entry is reduced.
        return _report(original, record, call, tracker.current(), None)

    return track_moe_metrics if tracker.is_dict() else original  # which calls the class


def reducing_class(original: Callable[..., None], record: Record) -> Callable[..., None]:
    def _sync_metrics(self: Any, metric_names: list[str], pg_collection: Any) -> None:
        entries = tracker.EntriesOf(self)
        reduce = _prepared.get() or _prepare(record, entries, metric_names, pg_collection)
        return reduce() if reduce else original(self, metric_names, pg_collection)

    return _sync_metrics


def reducing_dict(original: Callable[..., None], record: Record) -> Callable[..., None]:
    def reduce_across_ranks(track_names: list[str] | None, pg_collection: Any) -> None:
        reduce = _prepared.get() or _prepare(record, tracker.current(), track_names, pg_collection)
        return reduce() if reduce else original(track_names, pg_collection)

    return reduce_across_ranks if tracker.is_dict() else original


def _report(
    original: Callable[..., Any],
    record: Record,
    call: dict[str, Any],
    entries: tracker.Entries,
    names: Iterable[str] | None,
) -> Any:
    token = _prepared.set(_prepare(record, entries, names, call["pg_collection"]))
    try:
        return original(**call | divisor.corrections(call, architecture.current()))
    finally:
        _prepared.reset(token)


def _prepare(
    record: Record, entries: tracker.Entries, names: Iterable[str] | None, collection: Any
) -> Reduce | None:
    """Agrees with the other ranks on the reduction that they all will run. None is stock's."""
    if dist.is_initialized() and dist.get_backend() == "fake":
        record.takes("the fake backend has no other rank to agree with")
        return None
    grid = process_groups.of_report(collection)
    if grid is None or (agreed := exchange.agree(entries, names, grid)) is None:
        record.takes("torch.distributed cannot tell the ranks of a process group")
        return None
    if len(agreed.models) > 1:
        record.note("the ranks' routers have different configs; the last rank's sets the divisor")
    if agreed.models or agreed.by_hand:
        architecture.SEEN.agreed = agreed.models[-1] if agreed.models else None
    reducing.make_room(entries, agreed.losses)
    return functools.partial(reducing.reduce, entries, agreed.losses, grid)
