"""NeMo-RL's log-probs and entropy. Each is the `apply` of an autograd function."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..._engine import Record
from ...ops._collectives import Group, shard_of
from ...ops.rl import policy
from .serving import Choice

Function = Callable[..., Any]


def log_probs(apply: Function, record: Record) -> Function:
    return _log_probs(apply, record, group_at=0)


def chunked_log_probs(apply: Function, record: Record) -> Function:
    return _log_probs(apply, record, group_at=1)  # after the chunk size


def _log_probs(original: Function, record: Record, group_at: int) -> Function:
    def apply(cls: type, logits: Tensor, target: Tensor, start: int, end: int, *rest: Any) -> Any:
        group = _or_world(rest[group_at])

        def stock(logits: Tensor, target: Tensor) -> Tensor:
            return original(cls, logits, target, start, end, *rest)

        def ours(logits: Tensor, target: Tensor) -> Tensor:
            return policy.from_logits(logits, target, group)[0]

        reason = _subclassed(cls, record)
        if record.enabled and not reason:
            reason = _uneven_shards(logits, start, end, group)
        return Choice(record, group, stock, ours, reason).on_logits(logits, target)

    return apply


def negative_entropy(original: Function, record: Record) -> Function:
    def apply(cls: type, logits: Tensor, chunk_size: int, tp_group: Group, *rest: Any) -> Any:
        group = _or_world(tp_group)

        def stock(logits: Tensor) -> Tensor:
            return original(cls, logits, chunk_size, tp_group, *rest)

        def ours(logits: Tensor) -> Tensor:
            return -policy.entropy_from_logits(logits, group)

        reason = _subclassed(cls, record)
        if record.enabled and not reason:
            reason = _uneven_shards(logits, None, None, group)
        return Choice(record, group, stock, ours, reason).on_logits(logits)

    return apply


def _or_world(group: Group) -> Group:
    return dist.group.WORLD if group is None else group


def _subclassed(cls: type, record: Record) -> str | None:
    is_target = (cls.__module__, f"{cls.__qualname__}.apply") == (record.home, record.patch.name)
    return None if is_target else f"{cls.__qualname__} is a subclass"


def _uneven_shards(logits: Tensor, start: int | None, end: int | None, group: Group) -> str | None:
    """NeMo-RL also serves DTensors, whose last shard may be narrower. No one rank can tell."""
    (rank, size), width = shard_of(group), logits.size(-1)
    in_order = start is None or (start, end) == (rank * width, (rank + 1) * width)
    widest, narrowest = width, width if in_order else 0
    if size > 1:
        # Every rank of the group makes this call. The host waits, as it does in NeMo-RL's own.
        extremes = torch.tensor([widest, -narrowest], device=logits.device)
        dist.all_reduce(extremes, dist.ReduceOp.MAX, group)
        widest, narrowest = extremes.abs().tolist()
    return None if widest == narrowest else "the ranks do not hold equal shards in their order"
