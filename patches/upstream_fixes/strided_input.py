"""A sequence-parallel linear layer takes a slice as its input. Every release needs this.

It hands its input to an all-gather, and NCCL takes only contiguous tensors. Latent attention
without a norm gives it a slice of the down projection.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from ..._engine import Record

_SEQUENCE_PARALLEL = 4  # after the weight, the bias, the accumulation fusion and allreduce_dgrad


def made_contiguous(original: Callable[..., Any], record: Record) -> Callable[..., Any]:
    def forward(ctx: Any, x: Tensor, *rest: Any) -> Any:
        if rest[_SEQUENCE_PARALLEL] and not x.is_contiguous() and record.takes():
            x = x.contiguous()
        return original(ctx, x, *rest)

    return forward
