"""For a patch that makes a collective which stock does not."""

from ..._engine import Record
from ..._engine.process import PROCESS


def is_expected(record: Record) -> bool:
    """Whether other ranks may be running it. One that stepped aside after start-up may be alone."""
    feature = record.feature
    return feature.on and (record.enabled or feature.was_agreed) and not PROCESS.stock_blocks
