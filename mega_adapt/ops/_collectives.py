"""Process groups, through torch.distributed's functions alone: frameworks hand us proxies."""

from typing import Any

import torch.distributed as dist
from torch import Tensor

Group = dist.ProcessGroup | None  # None is this rank alone

# torch renamed these two, and warns at each use of an old name. They are looked up at every call,
# since frameworks wrap torch.distributed's functions after we are imported.
ALL_GATHER, REDUCE_SCATTER = (
    ("all_gather_single", "reduce_scatter_single")
    if hasattr(dist, "all_gather_single")
    else ("all_gather_into_tensor", "reduce_scatter_tensor")
)


def shard_of(group: Group) -> tuple[int, int]:
    """This rank's place in the group, and the group's size."""
    if group is None or (size := dist.get_world_size(group)) == 1:
        return 0, 1
    if size < 0:
        raise ValueError("group must be a process group that this rank belongs to.")
    return dist.get_rank(group), size


def all_gather(everyones: Tensor, mine: Tensor, group: dist.ProcessGroup) -> None:
    getattr(dist, ALL_GATHER)(everyones, mine, group=group)


def gather_tokens(mine: Tensor, group: Group, async_op: bool = False) -> tuple[Tensor, Any]:
    """Every rank's part of the first dimension, and the work to wait for."""
    whole = mine.new_empty(len(mine) * dist.get_world_size(group), *mine.shape[1:])
    return whole, getattr(dist, ALL_GATHER)(
        whole, mine.contiguous(), group=group, async_op=async_op
    )


def scatter_tokens(partial: Tensor, group: Group, async_op: bool = False) -> tuple[Tensor, Any]:
    """This rank's part of the sum over the ranks, and the work to wait for."""
    mine = partial.new_empty(len(partial) // dist.get_world_size(group), *partial.shape[1:])
    return mine, getattr(dist, REDUCE_SCATTER)(mine, partial, group=group, async_op=async_op)
