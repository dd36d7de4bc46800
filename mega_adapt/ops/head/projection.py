"""The head's three matrix products, a chunk of tokens at a time, and their collectives."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from ...kernels.loss.formula import Formula
from .._collectives import all_gather, reduce_scatter
from ..grads.products import add_weight_gradient, weight_gradient

Rows = Tensor | slice | None  # a chunk's token numbers, or None for all tokens


class Head(NamedTuple):
    formula: Formula
    group: dist.ProcessGroup | None  # never a group of one
    sequence_parallel: bool
    dtype: torch.dtype  # of the products
    chunk: int  # the most rows at a time
    watch: Callable[[Rows, Tensor], None] | None = None  # sees each chunk's logits in forward
    accumulation_fusion: bool = False


def select(per_token: Tensor, rows: Rows) -> Tensor:
    if isinstance(rows, Tensor):
        return per_token.index_select(0, rows)
    return per_token if rows is None else per_token[rows]


class Projection:
    """Every chunk reuses `space` for its logits, and then for their gradient."""

    def __init__(self, hidden: Tensor, weight: Tensor, head: Head, space: Tensor | None) -> None:
        hidden = hidden.to(head.dtype)
        if head.group is not None and head.sequence_parallel:
            mine = hidden.contiguous()
            hidden = mine.new_empty((len(mine) * head.group.size(), *mine.shape[1:]))
            all_gather(hidden, mine, head.group)
        self.hidden, self.weight = hidden.reshape(-1, hidden.size(-1)), weight.to(head.dtype)
        self.space = hidden.new_empty(head.chunk, len(weight)) if space is None else space

    @functools.cached_property
    def _copies(self) -> Tensor:
        return self.hidden.new_empty(len(self.space), self.hidden.size(1))

    def inputs(self, rows: Rows) -> Tensor:
        if not isinstance(rows, Tensor):
            return select(self.hidden, rows)
        return torch.index_select(self.hidden, 0, rows, out=self._copies[: len(rows)])

    def logits(self, inputs: Tensor) -> Tensor:
        return torch.mm(inputs, self.weight.t(), out=self.space[: len(inputs)])


class Gradients:
    """Collects the chunks' gradients. The weight's is summed in fp32, into `total` if given."""

    def __init__(self, of_hidden: bool, of_weight: bool, total: Tensor | None = None) -> None:
        self._of_hidden, self._of_weight = of_hidden, of_weight
        self.hidden: Tensor | None = None
        self.weight = total

    def add(self, projection: Projection, rows: Rows, inputs: Tensor, gradient: Tensor) -> None:
        if self._of_weight:
            self._add_to_weight(inputs, gradient, alone=rows is None)
        if self._of_hidden and rows is None:
            self.hidden = gradient @ projection.weight
        elif self._of_hidden and isinstance(rows, slice):
            if self.hidden is None:
                self.hidden = inputs.new_empty(projection.hidden.shape)
            torch.mm(gradient, projection.weight, out=self.hidden[rows])
        elif self._of_hidden and isinstance(rows, Tensor):
            if self.hidden is None:
                self.hidden = inputs.new_zeros(projection.hidden.shape)
            self.hidden.index_copy_(0, rows, torch.mm(gradient, projection.weight, out=inputs))

    def _add_to_weight(self, inputs: Tensor, gradient: Tensor, alone: bool) -> None:
        if self.weight is not None:
            add_weight_gradient(inputs, gradient, self.weight)
        else:
            self.weight = gradient.t() @ inputs if alone else weight_gradient(inputs, gradient)


def summed_over_shards(gradient: Tensor, shape: torch.Size, head: Head) -> Tensor:
    """Each shard of the vocabulary gives a part of the hidden states' gradient."""
    if head.group is not None and head.sequence_parallel:
        mine = gradient.new_empty(len(gradient) // head.group.size(), shape[-1])
        reduce_scatter(mine, gradient, head.group)
        return mine.view(shape)
    if head.group is not None:
        dist.all_reduce(gradient, group=head.group)
    return gradient.view(shape)
