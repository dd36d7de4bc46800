"""The head's three matrix products, a chunk of tokens at a time, and their collectives.

Every rank of the group reaches those: they depend on the call's arguments alone, and on whether
the hidden states, which the ranks share, need a gradient. Megatron's linear layer assumes the same.
"""

import functools
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from ...kernels.loss.options import Options
from .._collectives import Group, all_gather, reduce_scatter
from ..grads.products import add_weight_gradient, weight_gradient
from .chunks import ALL

Rows = Tensor | slice  # a chunk's token numbers


class Head(NamedTuple):
    options: Options
    group: Group  # never a group of one
    sequence_parallel: bool  # never without a group
    dtype: torch.dtype  # of the products
    chunk: int  # the most rows at a time
    of_hidden: bool  # the gradients that are needed
    of_weight: bool
    accumulation_fusion: bool = False
    with_peaks: bool = False  # a second result: each row's largest logit, and its column
    sums_shards: bool = True  # or the caller adds up the shards' parts of hidden's gradient


def select(per_token: Any, rows: Rows) -> Any:
    if per_token is None or rows is ALL:
        return per_token
    return per_token.index_select(0, rows) if isinstance(rows, Tensor) else per_token[rows]


class Projection:
    """Every chunk reuses `space` for its logits, and then for their gradient."""

    def __init__(self, hidden: Tensor, weight: Tensor, head: Head) -> None:
        hidden = hidden.to(head.dtype)
        if head.group is not None and head.sequence_parallel:
            mine = hidden.contiguous()
            hidden = mine.new_empty((len(mine) * dist.get_world_size(head.group), *mine.shape[1:]))
            all_gather(hidden, mine, head.group)
        self.hidden, self.weight = hidden.reshape(-1, hidden.size(-1)), weight.to(head.dtype)
        self._head = head
        self.of_hidden: Tensor | None = None
        self.of_weight: Tensor | None = None  # in fp32, unless there is only one chunk

    @functools.cached_property
    def space(self) -> Tensor:
        return self.hidden.new_empty(self._head.chunk, len(self.weight))

    @functools.cached_property
    def _copies(self) -> Tensor:
        return self.hidden.new_empty(self._head.chunk, self.hidden.size(1))

    def inputs(self, rows: Rows) -> Tensor:
        if isinstance(rows, slice):
            return select(self.hidden, rows)
        return torch.index_select(self.hidden, 0, rows, out=self._copies[: len(rows)])

    def logits(self, inputs: Tensor) -> Tensor:
        return torch.mm(inputs, self.weight.t(), out=self.space[: len(inputs)])

    def add_gradients(self, rows: Rows, inputs: Tensor, gradient: Tensor) -> None:
        if self.of_weight is not None:
            add_weight_gradient(inputs, gradient, self.of_weight)
        elif self._head.of_weight:
            alone = rows is ALL
            self.of_weight = gradient.t() @ inputs if alone else weight_gradient(inputs, gradient)
        if not self._head.of_hidden:
            return
        if self.of_hidden is None:
            make = inputs.new_empty if isinstance(rows, slice) else inputs.new_zeros
            self.of_hidden = make(self.hidden.shape)
        if isinstance(rows, slice):
            torch.mm(gradient, self.weight, out=select(self.of_hidden, rows))
        else:
            self.of_hidden.index_copy_(0, rows, torch.mm(gradient, self.weight, out=inputs))


def summed_over_shards(gradient: Tensor, head: Head) -> Tensor:
    """Each shard of the vocabulary gives a part of the hidden states' gradient."""
    if head.group is not None and head.sequence_parallel:
        mine = gradient.new_empty(
            len(gradient) // dist.get_world_size(head.group), gradient.size(1)
        )
        reduce_scatter(mine, gradient, head.group)
        return mine
    if head.group is not None and head.sums_shards:
        dist.all_reduce(gradient, group=head.group)
    return gradient
