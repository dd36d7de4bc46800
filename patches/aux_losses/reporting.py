"""Reporting: we agree, reduce and count the layers. Megatron's own code then logs."""

import contextvars
import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch.distributed as dist

from ..._engine import Record
from . import AUX_LOSSES, agreement, divisor, groups, model, reducing, tracker

_FAKE = "stock used: the fake backend has no other rank to agree with"

# The divisor depends on the agreement, so a report makes it before the original comes to reduce.
_prepared: contextvars.ContextVar[Callable[[], None] | None] = contextvars.ContextVar(
    "prepared", default=None
)


def of_class(original: Callable[..., str], record: Record) -> Callable[..., str]:
    def report(**call: Any) -> str:
        names = call["track_names"]
        entries = tracker.EntriesOf(call["self"])
        return _report(original, call, entries, [names] if isinstance(names, str) else names)

    return report


def of_dict(original: Callable[..., Any], record: Record) -> Callable[..., Any]:
    def track_moe_metrics(**call: Any) -> Any:
        # It logs every entry, whatever `track_names` says, so every entry is reduced.
        return _report(original, call, tracker.current(), None)

    return track_moe_metrics if tracker.is_dict() else original  # which calls the class


def reducing_class(original: Callable[..., None], record: Record) -> Callable[..., None]:
    def _sync_metrics(self: Any, metric_names: list[str], pg_collection: Any) -> None:
        if _is_fake():
            return original(self, metric_names, pg_collection)
        (_prepared.get() or _prepare(tracker.EntriesOf(self), metric_names, pg_collection))()

    return _sync_metrics


def reducing_dict(original: Callable[..., None], record: Record) -> Callable[..., None]:
    def reduce_across_ranks(track_names: list[str] | None, pg_collection: Any) -> None:
        if _is_fake():
            return original(track_names, pg_collection)
        (_prepared.get() or _prepare(tracker.current(), track_names, pg_collection))()

    return reduce_across_ranks if tracker.is_dict() else original


def _report(
    original: Callable[..., Any],
    call: dict[str, Any],
    entries: tracker.Entries,
    names: Iterable[str] | None,
) -> Any:
    if _is_fake():
        return original(**call)
    token = _prepared.set(_prepare(entries, names, call["pg_collection"]))
    try:
        return original(**call | divisor.corrections(call, model.current()))
    finally:
        _prepared.reset(token)


def _prepare(
    entries: tracker.Entries, names: Iterable[str] | None, collection: Any
) -> Callable[[], None]:
    """Agrees with the other ranks, and returns the reduction that they all will run."""
    grid = groups.of_report(collection)
    agreed = agreement.agree(entries, names, grid)
    if len(agreed.models) > 1:
        _note("the ranks' routers have different configs; the last rank's sets the mean's divisor")
    if agreed.models or agreed.by_hand:
        model.SEEN.agreed = agreed.models[-1] if agreed.models else None
    reducing.make_room(entries, agreed.losses)
    return functools.partial(reducing.reduce, entries, agreed.losses, grid)


def _is_fake() -> bool:
    fake = dist.is_initialized() and dist.get_backend() == "fake"
    if fake:
        _note(_FAKE)
    return fake


def _note(reason: str) -> None:
    reporter = "track_moe_metrics" if tracker.is_dict() else "MoEMetricsTracker.report"
    AUX_LOSSES.record(reporter).note(reason)
