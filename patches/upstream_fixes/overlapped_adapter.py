"""Megatron-Bridge's adapter on a shared expert's second layer, with `moe_shared_expert_overlap`.

That layer gives a partial sum, which Megatron adds up over the tensor-parallel ranks later. The
adapter adds its whole output on each rank, so forward counts it once a rank, and backward once.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from ..._engine import Record
from ...ops._collectives import shard_of


def counted_once(original: Callable[..., None], record: Record) -> Callable[..., None]:
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        base, adapter = self.to_wrap, self.adapter
        is_partial = getattr(base, "parallel_mode", "") is None
        is_partial |= getattr(base, "explicit_expert_comm", False)
        is_row = getattr(adapter, "input_is_parallel", False) and not adapter.is_expert
        if is_partial and is_row and _ranks(adapter) > 1:
            record.note()
            adapter.register_forward_hook(_this_ranks_share)

    return __init__


def _ranks(adapter: Any) -> int:
    return shard_of(adapter.linear_in.tp_group)[1]


def _this_ranks_share(adapter: Any, _: Any, output: Tensor) -> Tensor:
    """The gradient passes whole."""
    value = output.detach()
    return value / _ranks(adapter) + (output - value)
