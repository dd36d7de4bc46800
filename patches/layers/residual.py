"""A layer's residual connections.

Megatron sends bias, dropout and addition through torch.compile. With no bias and no dropout there
is nothing to fuse, and entering the compiled function costs the host more than the addition.
The addition's other half, in backward, is left to the kernel of the norm that read the residual.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from ..._engine import Record
from ...ops.layers.norm import through_its_norm
from .._megatron import bypass
from .serving import is_traced


def fused(original: Callable[..., Any], record: Record) -> Callable[..., Any]:
    def bias_dropout_add(x_with_bias: tuple[Any, Any], residual: Tensor, prob: float) -> Any:
        x, bias = x_with_bias
        if is_traced(record):
            return original(x_with_bias, residual, prob)
        if bias is None and not prob and x.dtype == residual.dtype:
            if record.takes(bypass.why_not_body(original)):
                return through_its_norm(residual, x) + x
        else:
            record.note("not needed: there is a bias, dropout or a cast to fuse", warn=False)
        return original(x_with_bias, through_its_norm(residual, x), prob)

    return bias_dropout_add


def unfused(original: Callable[..., Any], record: Record) -> Callable[..., Any]:
    def bias_dropout_add_unfused(training: bool) -> Callable[..., Any]:
        add = original(training)

        def bias_dropout_add(x_with_bias: tuple[Any, Any], residual: Tensor, prob: float) -> Any:
            if not is_traced(record):
                given, residual = residual, through_its_norm(residual, x_with_bias[0])
                if residual is not given:
                    record.note()
            return add(x_with_bias, residual, prob)

        return bias_dropout_add

    return bias_dropout_add_unfused
