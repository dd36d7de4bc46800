"""A linear layer as plain values, whichever module it was read from."""

from typing import Literal, NamedTuple

from torch import Tensor

from ...kernels.activation.options import Activation
from ...kernels.norm.options import Norm
from .._collectives import Group


class InputNorm(NamedTuple):
    weight: Tensor
    bias: Tensor | None
    options: Norm


class InputActivation(NamedTuple):
    bias: Tensor | None  # of the layer before, which left it to be added here
    options: Activation


class Linear(NamedTuple):
    """y = before(x) @ weight.T + bias. A weight trains if it requires a gradient."""

    weight: Tensor  # this rank's shard
    bias: Tensor | None = None
    before: InputNorm | InputActivation | None = None  # an activation never precedes a "column"
    # A column-parallel layer's ranks share its input, and a row-parallel one's add up its output.
    parallel_mode: Literal["column", "row"] | None = None  # None makes no collective
    group: Group = None
    sequence_parallel: bool = False  # each rank has only its own tokens of what they share
    accumulation_fusion: bool = False  # the weight's gradient goes straight into `main_grad`
