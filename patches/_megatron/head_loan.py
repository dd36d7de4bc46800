"""The memory that the head gives up, by holding fewer logits, for recomputation to keep more."""

import dataclasses
import weakref
from typing import Any


@dataclasses.dataclass
class Loan:
    # What the head found in the model's last training pass.
    bytes_a_token: int = 0  # of this rank's logits
    has_labels: bool = False
    is_frozen: bool = False  # so that smaller chunks cost it no time
    was_fused: bool = False
    # What this pass's layers ask. Only the first is the same on all tensor-parallel ranks.
    is_asked: bool = False
    amount: int = 0


LOANS = weakref.WeakKeyDictionary[Any, Loan]()  # by a model's decoder
