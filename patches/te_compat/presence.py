"""Whether a patch stands in for Transformer Engine."""

from ..._engine import Record
from .._megatron.modes import has_te


def stands_in(record: Record) -> bool:
    return not has_te() and record.takes()
