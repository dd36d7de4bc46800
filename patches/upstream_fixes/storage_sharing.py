"""Recomputing a norm or an activation needs no C++ compiler. Releases from 0.17 need this.

Megatron frees such an output's storage, and refills it in backward through an extension that it
compiles there. Python cannot point one storage at another's memory, so we copy, as 0.16 did.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from ..._engine import Record


def without_a_compiler(original: Callable[[], Any], record: Record) -> Callable[[], Any]:
    return lambda: _refill if record.takes() else original()


def _refill(freed: Tensor, recomputed: Tensor) -> None:
    """It works on storages, so every view sees the values, and no version counter moves."""
    storage, values = freed.untyped_storage(), recomputed.untyped_storage()
    storage.resize_(values.nbytes())
    storage.copy_(values)
    if type(recomputed) is Tensor:  # Megatron keeps it until backward, which would hold two copies
        layout = recomputed.storage_offset(), recomputed.shape, recomputed.stride()
        recomputed.data = recomputed.new_empty(0).set_(storage, *layout)
