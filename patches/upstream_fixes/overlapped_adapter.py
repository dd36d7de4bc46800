"""Megatron-Bridge's adapter on a shared expert's second layer, with `moe_shared_expert_overlap`.

That layer gives a partial sum, which Megatron adds up over the tensor-parallel ranks later. The
adapter adds its whole output on each rank, so forward counts it once a rank, and backward once.
"""

import sys
from collections.abc import Callable
from typing import Any

from torch import Tensor

from ..._engine import PatchError, Record
from ..._engine.fingerprint import fingerprint
from ...ops._collectives import shard_of

_UTILS = "megatron.bridge.peft.utils"
_CODE = (
    "megatron.bridge.peft.adapter_wrapper",
    "AdapterWrapper.__init__",
    (f"{_UTILS}:ParallelLinearAdapter.__init__", f"{_UTILS}:ParallelLinearAdapter.forward"),
)
_FAULTY = "80770c90", "b9a6aea4"  # 0.5.1 and 0.8.0; a later one may have its own repair


def counted_once(original: Callable[..., None], record: Record) -> Callable[..., None]:
    def linear_fc2_forward(self: Any, *args: Any, **kwargs: Any) -> None:
        adapter: Any = getattr(self.linear_fc2, "adapter", None)
        is_bridges = isinstance(
            adapter, getattr(sys.modules.get(_UTILS), "ParallelLinearAdapter", ())
        )
        if not (is_bridges and _ranks(adapter) > 1 and record.takes()):
            return original(self, *args, **kwargs)
        if fingerprint(*_CODE) not in _FAULTY:
            raise PatchError(
                "Megatron-Bridge 0.5.1 and 0.8.0 count a shared expert's adapter once for each "
                "tensor-parallel rank, and mega_adapt cannot tell whether this version does. "
                "Turn moe_shared_expert_overlap off, or install one of those."
            )
        with adapter.register_forward_hook(_this_ranks_share):
            return original(self, *args, **kwargs)

    return linear_fc2_forward


def _ranks(adapter: Any) -> int:
    return shard_of(adapter.linear_in.tp_group)[1]


def _this_ranks_share(adapter: Any, _: Any, output: Tensor) -> Tensor:
    """The gradient passes whole."""
    value = output.detach()
    return value / _ranks(adapter) + (output - value)
