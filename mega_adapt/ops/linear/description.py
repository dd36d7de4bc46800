"""A linear layer as plain values, whichever module it was read from."""

from typing import Literal, NamedTuple

from torch import Tensor

from ...kernels.activation.options import Activation
from ...kernels.fp8.options import Source
from ...kernels.norm.options import Norm
from .._collectives import Group
from .._fp8 import Recipe


class InputNorm(NamedTuple):
    weight: Tensor
    bias: Tensor | None
    options: Norm


class InputActivation(NamedTuple):
    bias: Tensor | None  # of the layer before, which left it to be added here
    options: Activation


class Adapter(NamedTuple):
    """LoRA adds scale * dropout(x) @ down.T @ up.T, where x is the GEMM's input."""

    down: Tensor
    up: Tensor
    scale: float
    dropout: float = 0.0
    # Each tensor-parallel rank needs all of a column-parallel layer's `down`, or of a row-parallel
    # one's `up`, and finds a part of its gradient. With None, the caller adds those parts up.
    sharing: Literal["sharded", "replicated"] | None = None


class Relay:
    """Between an MLP's two fp8 layers. The second leaves the activation's backward to the first,
    which casts its result without writing it. Nothing else may read what passes between them.
    """

    is_open = False  # by the first, if it needs only the cast
    gradient: Source | None = None


class Fp8(NamedTuple):
    recipe: Recipe
    keeps_cast: bool = False  # of an activation's result, which backward otherwise makes again
    relay: Relay | None = None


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
    adapter: Adapter | None = None
    fp8: Fp8 | None = None  # an adapter stays in 16 bits
