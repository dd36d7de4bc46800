"""The `layers` feature: a layer's residual connections, as one addition where that is all they are.

Megatron sends bias, dropout and addition through torch.compile. With no bias and no dropout there
is nothing to fuse, and entering the compiled function costs the host more than the addition.
"""

from collections.abc import Callable
from typing import Any

from .._engine.dispatch import note, takes
from .._engine.patch import Feature, Patch

_KEY = "layers/bias_dropout_add_fused_train"


def _adding_directly(original: Callable[..., Any]) -> Callable[..., Any]:
    def bias_dropout_add(x_with_bias: tuple[Any, Any], residual: Any, prob: float) -> Any:
        x, bias = x_with_bias
        if bias is not None or prob or x.dtype != residual.dtype:
            note(_KEY, "not needed: there is a bias, dropout or a cast to fuse", warn=False)
        elif takes(_KEY):
            return residual + x
        return original(x_with_bias, residual, prob)

    return bias_dropout_add


LAYERS = Feature(
    "layers",
    swaps=True,
    patches=(
        Patch(
            "bias_dropout_add_fused_train",
            ("megatron.core.fusions.fused_bias_dropout",),
            _adding_directly,
            needs=("x_with_bias", "residual", "prob"),
            watches=True,
            optional=True,
        ),
    ),
)
