"""Our experts' gradients become ready in another order than stock's, and one rank may run stock.

With `overlap_grad_reduce`, Megatron starts each bucket when it is full, so ranks would then add up
different buckets. `grad_buckets` starts them in one order. Without it, stock runs on every rank.
"""

from collections.abc import Callable
from typing import Any

from ..._engine import Record
from .._megatron.taking_part import buckets_start_in_order

_OVERLAPS = "_mega_adapt_overlaps_grad_reduce"


def marking_overlap(original: Callable[..., None], record: Record) -> Callable[..., None]:
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        if self.ddp_config.overlap_grad_reduce and self.dp_cp_group.size() > 1:
            for module in self.module.modules():
                if hasattr(module, "num_local_experts"):
                    setattr(module, _OVERLAPS, True)

    return __init__


def why_stock(layer: Any) -> str | None:
    if _OVERLAPS not in vars(layer) or buckets_start_in_order():
        return None
    return "with overlap_grad_reduce, the experts need the feature grad_buckets"
