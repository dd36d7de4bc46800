"""What a rotation is told, besides its tensors."""

from typing import NamedTuple

from torch import Tensor

from ..norm.options import Norm


class HeadNorms(NamedTuple):
    """An RMSNorm of each query head, and one of each key head."""

    query_weight: Tensor
    key_weight: Tensor
    options: Norm


class Rotation(NamedTuple):
    interleaved: bool = False  # a pair is two neighbours, and not half the rotated width apart
    scale: float = 1.0  # of the rotated part, as in YaRN
