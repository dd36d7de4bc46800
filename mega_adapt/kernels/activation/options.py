"""Which activation an MLP or an expert has."""

from typing import Literal, NamedTuple


class Activation(NamedTuple):
    """f(a), or if gated f(min(a, clamp)) * (clip(b, -clamp, clamp) + offset) for a row [a, b]."""

    function: Literal["silu", "gelu", "gelu_tanh", "quick_gelu", "relu", "squared_relu"]
    gated: bool
    clamp: float | None = None
    offset: float = 0.0
