"""From 0.21, Megatron's fused SwiGLU has a Triton backward that autograd does not record."""

from collections.abc import Callable
from typing import Any

import torch

from ..._engine import Record


def refusing_a_graph(original: Callable[..., Any], record: Record) -> Callable[..., Any]:
    def backward(ctx: Any, gradient: Any) -> Any:
        if torch.is_grad_enabled() and record.takes():
            raise RuntimeError(
                "A second derivative through Megatron's fused SwiGLU would lack that part. Turn "
                "bias_activation_fusion off to use create_graph=True."
            )
        return original(ctx, gradient)

    return backward
