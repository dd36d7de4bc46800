"""A parallel linear layer's collectives."""

from typing import Any

import torch.distributed as dist
from torch import Tensor

from .._collectives import gather_tokens, scatter_tokens
from .description import Linear


def gathers(layer: Linear, mode: str) -> bool:
    """A column-parallel layer gathers its input, and a row-parallel one its output's gradient."""
    return layer.sequence_parallel and layer.parallel_mode == mode


def gathered(x: Tensor, layer: Linear, mode: str, async_op: bool = False) -> tuple[Tensor, Any]:
    return gather_tokens(x, layer.group, async_op) if gathers(layer, mode) else (x, None)


def summed(partial: Tensor, layer: Linear, async_op: bool = False) -> tuple[Tensor, Any]:
    if layer.sequence_parallel:
        return scatter_tokens(partial, layer.group, async_op)
    return partial, dist.all_reduce(partial, group=layer.group, async_op=async_op)
