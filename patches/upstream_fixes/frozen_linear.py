"""A linear layer with a frozen weight is one GEMM, and its bias trains. Every release needs this.

Unless the weight needs a gradient, `torch.matmul` merges the leading dimensions only if their
strides agree, even where one has a single entry. The embedding's output for a batch of one row
fails that test, and then each token gets a matrix-vector product of its own.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..._engine import Record
from ...ops.linear.main_grad import refuse_a_second_derivative


def as_one_gemm(original: Callable[..., Any], record: Record) -> Callable[..., Any]:
    def multiply(ctx: Any, x: Tensor, *rest: Any) -> Any:
        if x.dim() > 2 and x.stride(-3) != x.stride(-2) * x.size(-2) and record.takes():
            x = x.flatten(0, -2).view(x.shape)
        return original(ctx, x, *rest)

    return multiply


def with_the_bias_gradient(original: Callable[..., Any], record: Record) -> Callable[..., Any]:
    multiply = as_one_gemm(original, record)

    def backward(ctx: Any, gradient: Tensor) -> Any:
        if torch.is_grad_enabled() and record.takes():
            refuse_a_second_derivative(False, ctx.allreduce_dgrad)
        of_input, of_weight, of_bias, *rest = multiply(ctx, gradient)
        if ctx.needs_input_grad[2] and of_bias is None and record.takes():
            of_bias = gradient.reshape(-1, gradient.size(-1)).sum(0)
        return of_input, of_weight, of_bias, *rest

    return backward
