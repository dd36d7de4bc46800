"""Heads whose forward makes the gradients too, so that backward only scales them."""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from ...kernels.loss.options import is_ignored
from .._collectives import shard_of
from .._library import step
from ..loss import rows as loss
from ..loss.checks import refuse_second_derivative
from .chunks import even_size, wanted_first
from .fused import projection_for
from .projection import Head, heads_main_grad, heads_placeholder, select, summed_over_shards


def _fake_forward(hidden: Tensor, weight: Tensor, _: Tensor, shares: Tensor, head: Head) -> Any:
    of_hidden = hidden.new_empty(shares.size(0), weight.size(1), dtype=head.dtype)
    of_weight = shares.new_empty(weight.shape) if head.of_weight else None
    return torch.empty_like(shares), of_hidden if head.of_hidden else None, of_weight


@step("linear_weighted_loss", fake=_fake_forward)
def _forward(
    hidden: Tensor, weight: Tensor, labels: Tensor, shares: Tensor, head: Head
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    projection, losses = projection_for(hidden, weight, len(labels), head), torch.zeros_like(shares)
    # Each chunk makes a collective, so all ranks take the rows that any of them wants.
    wanted = loss.wanted_by_any_rank(labels.contiguous(), len(weight), head.options, head.group)
    for rows in wanted_first(wanted, even_size(len(labels), head.chunk), head.chunk):
        inputs, per_token = projection.inputs(rows), (select(labels, rows), select(shares, rows))
        found, factors = projection.loss_and_gradient(inputs, *per_token)
        losses.index_copy_(0, rows, found)
        projection.add_gradients(rows, inputs, projection.space[: len(rows)], factors)
    return losses, projection.of_hidden, projection.of_weight


def _fake_backward(of_hidden: Any, of_weight: Any, _: Any, weight: Tensor, *more: Any) -> Any:
    if of_hidden is not None:
        shards = shard_of(more[1].group)[1] if more[1].sequence_parallel else 1
        of_hidden = weight.new_empty(of_hidden.size(0) // shards, weight.size(1), dtype=more[0])
    return of_hidden, None if of_weight is None else weight.new_empty(weight.shape)


@step("linear_weighted_loss_gradients", fake=_fake_backward)
def _backward(
    of_hidden: Tensor | None,
    of_weight: Tensor | None,
    scale: Tensor,
    weight: Tensor,
    hidden_dtype: torch.dtype,
    head: Head,
    compiled: bool,
) -> tuple[Tensor | None, Tensor | None]:
    if of_hidden is not None:
        scaled = torch.mul(of_hidden, scale, out=torch.empty_like(of_hidden, dtype=hidden_dtype))
        of_hidden = summed_over_shards(scaled, head)
    if of_weight is None:
        return of_hidden, None
    if (main_grad := heads_main_grad(weight, head.accumulation_fusion)) is None:
        return of_hidden, torch.mul(of_weight, scale, out=weight.new_empty(weight.shape))
    main_grad.addcmul_(of_weight, scale)
    return of_hidden, heads_placeholder(weight, compiled)


class WeightedSum(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, labels: Tensor, shares: Tensor, head: Head
    ) -> Tensor:
        losses, of_hidden, of_weight = _forward(hidden, weight, labels, shares, head)
        ctx.save_for_backward(of_hidden, of_weight)
        ctx.head, ctx.weight, ctx.shape, ctx.dtype = head, weight, hidden.shape, hidden.dtype
        return (losses * shares).sum()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative()
        of_hidden, of_weight = ctx.saved_tensors
        scale = upstream.view(1)  # without a dimension, it would be rounded to the other's type
        of_hidden, of_weight = _backward(
            of_hidden, of_weight, scale, ctx.weight, ctx.dtype, ctx.head, is_compiling()
        )
        return None if of_hidden is None else of_hidden.view(ctx.shape), of_weight, None, None, None


def goes_ahead(head: Head) -> bool:
    """Whether `OfFrozenWeight` serves it. Other ranks could not know, and fp16 needs its scale."""
    is_plain = head.group is None and head.dtype != torch.float16 and not head.with_peaks
    return is_plain and head.of_hidden and not head.of_weight


class OfFrozenWeight(torch.autograd.Function):
    """Each token's loss. Its gradient is all that is kept: neither logits nor hidden states."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, target: Tensor, head: Head) -> Tensor:
        labels = target.view(-1)
        shares = (~is_ignored(labels, head.options)).float()
        losses, of_hidden, _ = _forward(hidden, weight, labels, shares, head)
        ctx.save_for_backward(of_hidden)
        ctx.shape, ctx.dtype = hidden.shape, hidden.dtype
        return losses.view(target.shape)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative()
        (unscaled,) = ctx.saved_tensors
        scaled = torch.empty_like(unscaled, dtype=ctx.dtype)
        torch.mul(unscaled, upstream.reshape(-1, 1), out=scaled)
        return scaled.view(ctx.shape), None, None, None
