"""What the other ranks count on, whichever path this one takes."""

from ..._engine import Record, feature_named
from ..._engine.stock import STOCK

_BUCKETS = feature_named("grad_buckets")


def is_expected(record: Record) -> bool:
    """Whether other ranks may be running it. One that stepped aside after start-up may be alone."""
    feature = record.feature
    return feature.on and (record.enabled or feature.was_agreed) and not STOCK.blocks


def buckets_start_in_order() -> bool:
    """On every rank, however the gradients arrive. A late `aside` may be one rank's alone."""
    return _BUCKETS.on and (_BUCKETS.was_agreed or not _BUCKETS.aside)
