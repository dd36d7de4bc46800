"""An adapter's gradient reaches the norm that it reads. Transformer Engine 2.21 needs this.

With `return_layernorm_output_gathered`, it drops the gradient of that output. So we ask for this
rank's part, whose gradient it keeps, and gather that.
"""

import sys
from collections.abc import Callable
from typing import Any

import torch

from ..._engine import Record
from .._megatron.overrides import overriding


def keeping_its_gradient(original: Callable[..., Any], record: Record) -> Callable[..., Any]:
    if not sys.modules["megatron.core.extensions.transformer_engine"].HAVE_TE:
        return original  # our stand-in keeps it

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        is_dropped = self.return_layernorm_output_gathered and self.return_layernorm_output
        if not (is_dropped and torch.is_grad_enabled() and record.takes()):
            return original(self, *args, **kwargs)
        with overriding(self, return_layernorm_output_gathered=False):
            results = original(self, *args, **kwargs)
        if not (self.sequence_parallel and self.parallel_mode == "column"):
            return results
        from megatron.core.tensor_parallel import gather_from_sequence_parallel_region as gather

        if self.te_return_bias:
            return *results[:2], gather(results[2], group=self.tp_group)
        (output, normed), bias = results
        return (output, gather(normed, group=self.tp_group)), bias

    return forward
