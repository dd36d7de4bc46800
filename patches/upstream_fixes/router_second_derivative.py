"""A router keeps its part of a second derivative. Every release needs this on the TE stack.

Its backward multiplies through Transformer Engine's GEMM, which autograd does not record.
"""

import inspect
from collections.abc import Callable
from typing import Any

import torch

from ..._engine import Record
from .._megatron.overrides import overriding


def in_torch_when_recorded(original: Callable[..., Any], record: Record) -> Callable[..., Any]:
    namespace = inspect.unwrap(original).__globals__

    def backward(ctx: Any, *gradients: Any) -> Any:
        if not (torch.is_grad_enabled() and record.takes()):
            return original(ctx, *gradients)
        with overriding(namespace, te_general_gemm=None):
            return original(ctx, *gradients)

    return backward
