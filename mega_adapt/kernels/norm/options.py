"""What a norm is told, besides its tensors."""

from typing import NamedTuple

WIDEST_NORM = 16384  # a row stays in registers


class Norm(NamedTuple):
    eps: float
    rms: bool  # False subtracts the mean first, as LayerNorm does
    zero_centered: bool = False  # the gain is 1 + weight
