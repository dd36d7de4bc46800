"""What the kernels and their torch twins are told, besides their inputs."""

from typing import Literal, NamedTuple

from torch import Tensor

WIDEST_NORM = 16384  # a row stays in registers


class Norm(NamedTuple):
    eps: float
    rms: bool  # False subtracts the mean first, as LayerNorm does
    zero_centered: bool = False  # the gain is 1 + weight


class HeadNorms(NamedTuple):
    """An RMSNorm of each query head, and one of each key head."""

    query_weight: Tensor
    key_weight: Tensor
    options: Norm


class Activation(NamedTuple):
    function: Literal["silu", "gelu", "gelu_tanh"]
    gated: bool  # the first half of a row is activated, and multiplies the second


class Rotation(NamedTuple):
    interleaved: bool = False  # a pair is two neighbours, and not half the rotated width apart
    scale: float = 1.0  # of the rotated part, as in YaRN
