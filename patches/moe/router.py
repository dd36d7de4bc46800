"""A router's decision, as each token's k weights and k expert ids."""

from typing import Any

from torch import Tensor

from ..._engine import Record
from ...ops.moe.routing import from_dense


def route(
    router: Any, hidden_states: Tensor, padding_mask: Tensor | None, record: Record, **more: Any
) -> tuple[Tensor, Tensor]:
    """Calls the router, hooks and all. Gives float32 weights, and int32 ids with -1 for none."""
    return from_dense(*router(hidden_states, padding_mask, **more), router.config.moe_router_topk)
