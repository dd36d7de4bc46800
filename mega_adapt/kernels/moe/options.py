"""What the experts' kernels and their torch twins are told, besides their tensors."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

BLOCK_M = 128  # the sorted rows that one program multiplies, all of one expert

Matrices = Sequence[Any] | Tensor  # one for each expert


class Sorting(NamedTuple):
    """A token has k slots, and slot j of token t is number t * k + j. All tensors are int32.

    The slots that name an expert become rows, in order of expert and then of slot.
    """

    counts: Tensor  # [experts]: the rows of each
    offsets: Tensor  # [experts + 1]: where each one's rows start, and where the last one's end
    slot_of_row: Tensor  # [tokens * k], and -1 past the last row
    row_of_slot: Tensor  # [tokens, k], and -1 for an empty slot
    # For the Triton kernels:
    tiles: Tensor | None = None  # [tiles, 3]: an expert, a first row and an end
    tiles_used: Tensor | None = None  # [1]: the rest are empty

    @property
    def k(self) -> int:
        return self.row_of_slot.size(1)
