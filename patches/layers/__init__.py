"""The `layers` feature: a layer's residual connections, as one addition where that is all they are.

Megatron sends bias, dropout and addition through torch.compile. With no bias and no dropout there
is nothing to fuse, and entering the compiled function costs the host more than the addition.
"""

from collections.abc import Callable
from typing import Any

from ..._engine import Feature, Patch, Record
from . import without_te


def _adding_directly(original: Callable[..., Any], record: Record) -> Callable[..., Any]:
    def bias_dropout_add(x_with_bias: tuple[Any, Any], residual: Any, prob: float) -> Any:
        x, bias = x_with_bias
        if bias is not None or prob or x.dtype != residual.dtype:
            record.note("not needed: there is a bias, dropout or a cast to fuse", warn=False)
        elif record.takes():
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
            mode="watch",
            optional=True,
        ),
        *without_te.PATCHES,
    ),
)
