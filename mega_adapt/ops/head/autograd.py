"""The autograd functions of the fused head, which never hold more than one chunk of logits."""

from typing import Any

import torch
from torch import Tensor

from ...kernels.loss import formula as layout
from ..grads.main_grad import main_grad_of, stand_in_gradient
from ..loss import steps as _launch
from ..loss.checks import refuse_second_derivative
from ..loss.cross_entropy import gathered, loss_of
from .chunks import Queue, even_size, two_slices
from .projection import Gradients, Head, Projection, Rows, select, summed_over_shards


def _blank_statistics(labels: Tensor, width: int) -> Tensor:
    """Valid ones, for the rows that are skipped."""
    statistics = labels.new_zeros((len(labels), layout.STATISTICS), dtype=torch.float32)
    statistics[:, layout.TOTAL].fill_(1)
    statistics[:, layout.WIDTH].fill_(width)
    return statistics


class PerToken(torch.autograd.Function):
    """Results per token, for any upstream gradient.

    Backward takes over forward's last chunk of logits, and makes the others again.
    """

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, target: Tensor, head: Head) -> Any:
        projection, labels = Projection(hidden, weight, head, None), target.reshape(-1)

        def statistics_of(rows: Rows) -> Tensor:
            logits = projection.logits(projection.inputs(rows))
            if head.watch is not None:
                head.watch(rows, logits)
            ctx.kept = rows, projection.space
            return _launch.shard_statistics(logits, select(labels, rows), head.formula)

        if head.chunk == len(labels):
            statistics = statistics_of(None)
        elif slices := two_slices(len(labels), head.chunk):
            statistics = torch.cat([statistics_of(rows) for rows in slices])
        else:
            queue = Queue(~layout.is_ignored(labels, head.formula))
            statistics = _blank_statistics(labels, len(weight))
            first = queue.take(-(-head.chunk // 4))  # small, so that the kept one is large
            statistics.index_copy_(0, first, statistics_of(first))
            for rows in queue.rest(head.chunk, even=False):
                statistics.index_copy_(0, rows, statistics_of(rows))
        everyones = gathered(statistics.view(*target.shape, layout.STATISTICS), head.group)
        loss, normalizer, *entropy = _launch.combined_loss(everyones, target, head.formula)
        ctx.save_for_backward(hidden, weight, labels, normalizer.view(-1, layout.NORMALIZER))
        ctx.head, ctx.weight = head._replace(watch=None), weight  # saving may drop its attributes
        return (loss, *entropy) if entropy else loss

    @staticmethod
    def backward(ctx: Any, *upstreams: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative()
        hidden, weight, labels, normalizer = ctx.saved_tensors
        of_hidden, of_weight = ctx.needs_input_grad[:2]
        main_grad = main_grad_of(ctx.weight, ctx.head.accumulation_fusion) if of_weight else None
        direct = main_grad is not None and main_grad.dtype == torch.float32
        sums = Gradients(of_hidden, of_weight, main_grad if direct else None)
        per_token = [labels, normalizer, *(upstream.reshape(-1) for upstream in upstreams)]
        _differentiate(ctx, hidden, weight, per_token, sums)

        if sums.hidden is not None:
            sums.hidden = summed_over_shards(sums.hidden, hidden.shape, ctx.head)
        if main_grad is None or sums.weight is None:
            return sums.hidden, sums.weight, None, None
        if not direct:
            main_grad.add_(sums.weight)
        return sums.hidden, stand_in_gradient(ctx.weight), None, None


def _differentiate(
    ctx: Any, hidden: Tensor, weight: Tensor, per_token: list[Tensor], sums: Gradients
) -> None:
    """The logits' memory is free again when it returns."""
    head, (labels, _, *upstreams) = ctx.head, per_token
    kept, space = vars(ctx).pop("kept", (None, None))  # a second backward finds none
    projection = Projection(hidden, weight, head, space)

    def add(rows: Rows, at_hand: bool = False) -> None:
        inputs = projection.inputs(rows)
        logits = projection.space[: len(inputs)] if at_hand else projection.logits(inputs)
        target, normalizer, upstream, *second = (select(each, rows) for each in per_token)
        arguments = logits, target, normalizer, upstream, next(iter(second), None), head.formula
        sums.add(projection, rows, inputs, _launch.gradient_into(*arguments, overwrite=True))

    if head.chunk == len(labels):
        return add(None, at_hand=space is not None)
    if slices := two_slices(len(labels), head.chunk):
        add(slices[1], at_hand=space is not None)
        return add(slices[0])
    wanted = torch.stack(upstreams).ne(0).any(0) & ~layout.is_ignored(labels, head.formula)
    queue = Queue(wanted, done=kept)
    add(queue.take(head.chunk) if kept is None else kept, at_hand=kept is not None)
    for rows in queue.rest(head.chunk, even=True):
        add(rows)


class WeightedSum(torch.autograd.Function):
    """The sum of weighted losses. Forward makes the gradients too, and backward scales them."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, labels: Tensor, shares: Tensor, head: Head
    ) -> Tensor:
        projection = Projection(hidden, weight, head, None)
        sums, losses = Gradients(*ctx.needs_input_grad[:2]), torch.zeros_like(shares)

        def add(rows: Tensor) -> None:
            inputs = projection.inputs(rows)
            logits = projection.logits(inputs)
            loss = _loss_and_gradient(logits, select(labels, rows), select(shares, rows), head)
            losses.index_copy_(0, rows, loss)
            sums.add(projection, rows, inputs, logits)

        queue = Queue(_wanted_by_any_rank(labels, len(weight), head))
        add(queue.take(even_size(len(labels), head.chunk)))
        for rows in queue.rest(head.chunk, even=True):
            add(rows)
        ctx.save_for_backward(sums.hidden, sums.weight)
        ctx.head, ctx.weight, ctx.shape, ctx.dtype = head, weight, hidden.shape, hidden.dtype
        return (losses * shares).sum()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative()
        of_hidden, of_weight = ctx.saved_tensors
        scale = upstream.view(1)  # without a dimension, it would be rounded to the other's type
        if of_hidden is not None:
            scaled = torch.mul(of_hidden, scale, out=torch.empty_like(of_hidden, dtype=ctx.dtype))
            of_hidden = summed_over_shards(scaled, ctx.shape, ctx.head)
        if (
            of_weight is not None
            and (main_grad := main_grad_of(ctx.weight, ctx.head.accumulation_fusion)) is not None
        ):
            main_grad.addcmul_(of_weight, scale)
            of_weight = stand_in_gradient(ctx.weight)
        elif of_weight is not None:
            of_weight = torch.mul(of_weight, scale, out=torch.empty_like(ctx.weight))
        return of_hidden, of_weight, None, None, None


def _loss_and_gradient(logits: Tensor, target: Tensor, upstream: Tensor, head: Head) -> Tensor:
    """The gradient replaces the logits."""
    if head.group is None:
        return _launch.loss_and_gradient(logits, target, upstream, head.formula)
    loss, normalizer = loss_of(logits, target, head.formula, head.group)
    _launch.gradient_into(logits, target, normalizer, upstream, None, head.formula, overwrite=True)
    return loss


def _wanted_by_any_rank(labels: Tensor, width: int, head: Head) -> Tensor:
    """Each chunk makes a collective, so ranks with different chunks would hang.

    This is the collective that `PerToken` makes, so a rank that took that path answers it too.
    """
    wanted = ~layout.is_ignored(labels, head.formula)
    if head.group is None:
        return wanted
    statistics = _blank_statistics(labels, width)
    statistics[:, layout.PICKED] = wanted
    everyones = gathered(statistics, head.group)
    _launch.combined_loss(everyones, labels, head.formula)  # refuses uneven shards
    return everyones[..., layout.PICKED].ne(0).any(0)
