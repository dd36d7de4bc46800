"""Fused quick GeGLU clamps after it adds the bias, as unfused does. Every release needs this."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from ..._engine import Record


def clamping_after_the_bias(original: Callable[..., Any], record: Record) -> Callable[..., Any]:
    def weighted_bias_quick_geglu_impl(
        input: Tensor,
        bias: Tensor | None,
        weights: Tensor,
        fp8_input_store: bool = False,
        linear_offset: float = 0.0,
        clamp_value: float | None = None,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        if bias is not None and clamp_value is not None and record.takes():
            input, bias = input + bias, None
        options = fp8_input_store, linear_offset, clamp_value
        return original(input, bias, weights, *options, *args, **kwargs)

    return weighted_bias_quick_geglu_impl
