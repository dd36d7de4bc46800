"""A residual connection with no bias and no dropout is a plain addition.

Megatron sends it through torch.compile, and entering that costs the host more than the addition.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from ..._engine import NotNeeded, Record
from ...ops.stretch import known_sum
from .._megatron import bypass
from .._megatron.tape import output_is_known

_FUSED = NotNeeded("there is a bias, dropout or a cast to fuse")


def plain_addition(original: Callable[..., Any], record: Record) -> Callable[..., Any]:
    def bias_dropout_add(x_with_bias: tuple[Any, Any], residual: Tensor, prob: float) -> Any:
        x, bias = x_with_bias
        is_plain = bias is None and not prob and x.dtype == residual.dtype
        if record.takes(bypass.why_not_body(original) if is_plain else _FUSED):
            if output_is_known() and x.shape == residual.shape:
                return known_sum(x.detach(), residual, x)
            return residual + x
        return original(x_with_bias, residual, prob)

    return bias_dropout_add
