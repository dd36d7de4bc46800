"""Our experts behind another dispatcher, which hands them rows that are sorted already."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from ..._engine import Record
from ...ops.moe.sorting import experts_of_rows
from .._megatron import bypass
from . import bucket_order, stock_cases
from .local_experts import NOT_SERVED, LocalExperts, why_not_these


def on_sorted_rows(original: Callable[..., Any], record: Record) -> Callable[..., Any]:
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not record.enabled:
            return original(self, *args, **kwargs)
        experts = LocalExperts(self, record, is_called=True)
        if not record.takes(why_stock(experts, args, kwargs)):
            return original(self, *args, **kwargs)
        rows, counts, probs = args
        return experts(rows, probs.float().view(-1, 1), experts_of_rows(counts, rows)), None

    def why_stock(experts: LocalExperts, args: Any, kwargs: Any) -> str | None:
        if kwargs or len(args) != 3 or not all(isinstance(each, Tensor) for each in args):
            return "the call has other arguments than rows, their counts and their weights"
        rows, counts, probs = args
        if (rows.dim(), probs.numel(), len(counts)) != (
            2,
            len(rows),
            experts.module.num_local_experts,
        ):
            return "the rows, their counts and their weights do not match"
        return (
            stock_cases.why_own_experts(experts.module)
            or bucket_order.why_stock(experts.module)
            or bypass.why_not_body(original, experts.module, but=NOT_SERVED)
            or why_not_these(rows)
            or experts.why_stock(rows)
        )

    return forward
