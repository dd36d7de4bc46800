"""The two collectives that torch renamed. Some releases warn at every use of an old name."""

import torch.distributed as dist
from torch import Tensor

# Names, not functions: frameworks wrap torch.distributed's functions after we are imported.
ALL_GATHER, REDUCE_SCATTER = (
    ("all_gather_single", "reduce_scatter_single")
    if hasattr(dist, "all_gather_single")
    else ("all_gather_into_tensor", "reduce_scatter_tensor")
)


def all_gather(everyones: Tensor, mine: Tensor, group: dist.ProcessGroup) -> None:
    getattr(dist, ALL_GATHER)(everyones, mine, group=group)


def reduce_scatter(mine: Tensor, whole: Tensor, group: dist.ProcessGroup) -> None:
    getattr(dist, REDUCE_SCATTER)(mine, whole, group=group)
