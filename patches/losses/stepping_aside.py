"""What a rank owes the others when it runs Megatron's loss, for a reason that may be its alone.

We make the collectives of the plain and the native loss, so there is little.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..._engine import PatchError, Record
from ...ops.loss import exchanges, rows
from .._megatron import verify


def stock_loss(
    stock: Callable[..., Tensor],
    record: Record,
    logits: Tensor,
    target: Tensor,
    group: dist.ProcessGroup,
    is_awaited: bool,  # in our all-gather
    given: dict[str, Any],
) -> Tensor:
    if dist.get_world_size(group) == 1:
        return stock(logits, target, **given)
    if is_awaited and not rows.has_every_rank_left(target, group):
        raise PatchError(
            "Transformer Engine's loss is patched on this rank, and not on every tensor-parallel "
            "rank. Patch it on all of them, or set MEGA_ADAPT_DISABLE=losses."
        )
    if given.get("label_smoothing"):
        mean = logits.detach().mean(-1, dtype=torch.float32)
        exchanges.sum_of_means(mean / dist.get_world_size(group), group)
    loss = stock(logits, target, **given)
    all_verify(record, group, logits.device, is_ours=False)
    return loss


def all_verify(
    record: Record, group: dist.ProcessGroup, device: torch.device, is_ours: bool = True
) -> bool:
    """Whether to compare this call with stock's, which takes every rank of the group."""
    if not verify.is_due(record, group):
        return False
    everywhere = torch.tensor(int(is_ours), device=device)
    if dist.get_world_size(group) > 1:
        dist.all_reduce(everywhere, dist.ReduceOp.MIN, group)
    return bool(everywhere)
