"""The head's three GEMMs, a chunk of tokens at a time, and their collectives.

Every rank of the group reaches those: they depend on the call's arguments alone, and on whether
the hidden states, which the ranks share, need a gradient. Megatron's linear layer assumes the same.
"""

import enum
import functools
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from ...kernels.internals import backward_reaches_every_leaf
from ...kernels.loss.options import Options
from .._collectives import Group, gather_tokens, scatter_tokens
from ..linear.main_grad import main_grad_of, placeholders
from ..linear.wgrad import add_weight_gradient, weight_gradient
from ..loss import rows as loss
from .chunks import ALL

Rows = Tensor | slice  # a chunk's token numbers


class Head(NamedTuple):
    options: Options
    group: Group  # never a group of one
    sequence_parallel: bool  # never without a group
    dtype: torch.dtype  # of the GEMMs
    chunk: int  # the most rows at a time
    of_hidden: bool  # the gradients that are needed
    of_weight: bool
    accumulation_fusion: bool = False
    with_peaks: bool = False  # a second result: each row's largest logit, and its column
    sums_shards: bool = True  # or the caller adds up the shards' parts of hidden's gradient


class Keep(enum.Enum):
    """What a chunk must leave in `space`."""

    NOTHING = enum.auto()
    LOGITS = enum.auto()
    ANY_FORM = enum.auto()  # or whatever `factors` turns into their gradient


def select(per_token: Any, rows: Rows) -> Any:
    if per_token is None or rows is ALL:
        return per_token
    return per_token.index_select(0, rows) if isinstance(rows, Tensor) else per_token[rows]


class Projection:
    """Every chunk reuses `space` for its logits, and then for their gradient."""

    def __init__(self, hidden: Tensor, weight: Tensor, head: Head) -> None:
        hidden = hidden.to(head.dtype)
        if head.group is not None and head.sequence_parallel:
            hidden, _ = gather_tokens(hidden, head.group)
        self.hidden, self.weight = hidden.reshape(-1, hidden.size(-1)), weight.to(head.dtype)
        self.head = head
        self.of_hidden: Tensor | None = None
        self.of_weight: Tensor | None = None  # in fp32, unless there is only one chunk

    @functools.cached_property
    def space(self) -> Tensor:
        return self.hidden.new_empty(self.head.chunk, len(self.weight))

    @functools.cached_property
    def _copies(self) -> Tensor:
        return self.hidden.new_empty(self.head.chunk, self.hidden.size(1))

    def inputs(self, rows: Rows) -> Tensor:
        if isinstance(rows, slice):
            return select(self.hidden, rows)
        return torch.index_select(self.hidden, 0, rows, out=self._copies[: len(rows)])

    def logits(self, inputs: Tensor) -> Tensor:
        if self.head.options.unrounded:
            return weight_gradient(self.weight.t(), inputs.t())  # a GEMM into fp32
        return torch.mm(inputs, self.weight.t(), out=self.space[: len(inputs)])

    def statistics(
        self, inputs: Tensor, labels: Tensor, temperature: Tensor | None, keep: Keep
    ) -> Tensor:
        return loss.statistics(self.logits(inputs), labels, temperature, self.head.options)

    def factors(self, normalizer: Tensor, rows: Rows) -> Tensor | None:
        """The last chunk's rows times these are their gradient. None if it left logits."""
        return None

    def most_rows_again(self) -> int:
        return self.head.chunk

    def project_again(self, rows: Rows, per_token: list[Any]) -> None:
        """Adds the gradients of rows that were not kept."""
        inputs = self.inputs(rows)
        arguments: Any = *per_token, self.head.options, True
        gradient = loss.gradient(self.logits(inputs), *arguments)
        self.add_gradients(rows, inputs, gradient.to(inputs.dtype))

    def loss_and_gradient(
        self, inputs: Tensor, labels: Tensor, shares: Tensor
    ) -> tuple[Tensor, Tensor | None]:
        """The losses, and the factors, if any, of the gradient that is now in `space`."""
        logits, head = self.logits(inputs), self.head
        return loss.loss_and_gradient(logits, labels, shares, head.options, head.group), None

    def add_gradients(
        self, rows: Rows, inputs: Tensor, gradient: Tensor, factors: Tensor | None = None
    ) -> None:
        """The rows' factors go into the GEMMs' small operand and small result."""
        if self.head.of_weight:
            if factors is not None:
                inputs = torch.mul(inputs, factors[:, None], out=self._copies[: len(inputs)])
            self._add_to_weights(rows, inputs, gradient)
        if self.head.of_hidden:
            self._add_to_hiddens(rows, inputs, gradient, factors)

    def _add_to_weights(self, rows: Rows, inputs: Tensor, gradient: Tensor) -> None:
        if self.of_weight is not None:
            add_weight_gradient(inputs, gradient, self.of_weight)
        else:
            alone = rows is ALL
            self.of_weight = gradient.t() @ inputs if alone else weight_gradient(inputs, gradient)

    def _add_to_hiddens(
        self, rows: Rows, inputs: Tensor, gradient: Tensor, factors: Tensor | None
    ) -> None:
        if self.of_hidden is None:
            make = inputs.new_empty if isinstance(rows, slice) else inputs.new_zeros
            self.of_hidden = make(self.hidden.shape)
        out = select(self.of_hidden, rows) if isinstance(rows, slice) else inputs
        if factors is None:
            torch.mm(gradient, self.weight, out=out)
        else:  # in fp32, so that it is still rounded only once
            torch.mul(weight_gradient(self.weight, gradient.t()), factors[:, None], out=out)
        if isinstance(rows, Tensor):
            self.of_hidden.index_copy_(0, rows, out)


def summed_over_shards(gradient: Tensor, head: Head) -> Tensor:
    """Each shard of the vocabulary gives a part of the hidden states' gradient."""
    if head.group is not None and head.sequence_parallel:
        return scatter_tokens(gradient, head.group)[0]
    if head.group is not None and head.sums_shards:
        dist.all_reduce(gradient, group=head.group)
    return gradient


def heads_main_grad(weight: Tensor, fusion: bool) -> Tensor | None:
    """No layer's CUDA graph holds a head, so `autograd.grad` always gets the true gradient."""
    return main_grad_of(weight, fusion) if backward_reaches_every_leaf() else None


def heads_placeholder(weight: Tensor, compiled: bool = False) -> Tensor | None:
    """Zeros, since DDP must still add what a tied embedding sends. A graph needs them whole."""
    return weight.new_zeros(weight.shape) if compiled else placeholders([weight], fusion=False)[0]
