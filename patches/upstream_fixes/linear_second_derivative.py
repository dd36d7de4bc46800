"""Refuses a wrong second derivative through Megatron's linear layers. Every release needs this."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..._engine import Record
from ...ops.linear.main_grad import refuse_a_second_derivative


def refusing_a_graph(original: Callable[..., Any], record: Record) -> Callable[..., Any]:
    def backward(ctx: Any, gradient: Tensor) -> Any:
        if torch.is_grad_enabled() and record.takes():
            is_split = ctx.allreduce_dgrad or ctx.sequence_parallel
            refuse_a_second_derivative(ctx.gradient_accumulation_fusion, is_split)
        return original(ctx, gradient)

    return backward
