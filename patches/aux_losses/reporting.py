"""Reporting: we agree, reduce and count the layers. Megatron's own code then logs."""

import contextvars
import functools
import sys
from collections.abc import Callable, Iterable
from typing import Any

import torch.distributed as dist

from ..._engine import Record
from .._megatron import bypass
from .._megatron.taking_part import is_expected
from . import architecture, divisor, exchange, process_groups, reducing, tracker

Reduce = Callable[[], None]

# The divisor depends on the agreement, so a report makes it before the original comes to reduce.
_prepared: contextvars.ContextVar[Reduce | None] = contextvars.ContextVar("prepared")
# We ask Megatron for its groups and its tracker, as stock does.
_CALLED = (
    "get_pipeline_model_parallel_group",
    "get_data_parallel_group",
    "get_moe_layer_wise_logging_tracker",
)


def of_class(original: Callable[..., str], record: Record) -> Callable[..., str]:
    def report(**call: Any) -> str:
        names = [names] if isinstance(names := call["track_names"], str) else names
        return _report(original, record, call, call["self"], names)

    return report


def of_dict(original: Callable[..., Any], record: Record) -> Callable[..., Any]:
    def track_moe_metrics(**call: Any) -> Any:
        if tracker.is_dict():
            # It logs every entry, whatever `track_names` says, so every entry is reduced.
            return _report(original, record, call, None, None)
        record.takes()
        return original(**call)  # which calls the class

    return track_moe_metrics


def reducing_class(original: Callable[..., None], record: Record) -> Callable[..., None]:
    def _sync_metrics(self: Any, metric_names: list[str], pg_collection: Any) -> None:
        reduce = _reduction(record, self, metric_names, pg_collection)
        return reduce() if reduce else original(self, metric_names, pg_collection)

    return _sync_metrics


def reducing_dict(original: Callable[..., None], record: Record) -> Callable[..., None]:
    def reduce_across_ranks(track_names: list[str] | None, pg_collection: Any) -> None:
        if not tracker.is_dict():
            record.takes()
        elif reduce := _reduction(record, None, track_names, pg_collection):
            return reduce()
        return original(track_names, pg_collection)

    return reduce_across_ranks


def _report(
    original: Callable[..., Any],
    record: Record,
    call: dict[str, Any],
    holder: Any,
    names: Iterable[str] | None,
) -> Any:
    if not (record.takes() or is_expected(record)):
        return original(**call)
    token = _prepared.set(_prepare(record, holder, names, call["pg_collection"]))
    try:
        return original(**call | divisor.corrections(call, architecture.current()))
    finally:
        _prepared.reset(token)


def _reduction(
    record: Record, holder: Any, names: Iterable[str] | None, collection: Any
) -> Reduce | None:
    if not (record.takes() or is_expected(record)):
        return None
    if _prepared in contextvars.copy_context():
        return _prepared.get()
    return _prepare(record, holder, names, collection)


def _why_stock(holder: Any) -> str | None:
    """Whether the user has changed how this rank reduces. `holder` is a tracker that is a class."""
    if holder is not None:
        return bypass.why_not(holder, "_sync_metrics", but=_CALLED)
    utils = sys.modules[tracker.UTILS]
    return bypass.why_not(utils, "reduce_aux_losses_tracker_across_ranks", but=_CALLED)


def _prepare(
    record: Record, holder: Any, names: Iterable[str] | None, collection: Any
) -> Reduce | None:
    """Agrees with the other ranks on the reduction that they all will run. None is stock's."""
    if dist.is_initialized() and dist.get_backend() == "fake":
        record.takes("the fake backend has no other rank to agree with")
        return None
    if (grid := process_groups.of_report(collection)) is None:
        record.takes(process_groups.CANNOT_TELL)
        return None
    entries = tracker.current() if holder is None else tracker.EntriesOf(holder)
    if isinstance(agreed := exchange.agree(entries, names, grid, _why_stock(holder)), str):
        record.takes(agreed)
        return None
    if len(agreed.models) > 1:
        record.note("the ranks' routers have different configs; the last rank's sets the divisor")
    if agreed.models or agreed.by_hand:
        architecture.SEEN.agreed = agreed.models[-1] if agreed.models else None
    reducing.make_room(entries, agreed.losses)
    return functools.partial(reducing.reduce, entries, agreed.losses, grid)
