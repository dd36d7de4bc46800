"""Whether a kernel of ours serves a call."""

import sys
from typing import Any

from torch.compiler import is_compiling

from ..._engine import Record

ON_TE = "not needed: the layer is not one of Megatron's own"


def megatron(name: str) -> Any:
    """A module that a layer's own has imported. When we patch, it may still be half imported."""
    return sys.modules[f"megatron.core.{name}"]


def is_traced(record: Record) -> bool:
    """Ask this first: what follows it need not be traceable."""
    return is_compiling() and record.note("not needed: torch.compile fuses this", warn=False)


def serves(record: Record, reason: str | None) -> bool:
    """Records the answer. A reason that starts with "not needed" is no cause for a warning."""
    if reason is not None and reason.startswith("not needed"):
        record.note(reason, warn=False)
        return False
    return record.takes(reason)
