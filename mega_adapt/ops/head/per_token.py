"""The head's results per token, for any upstream gradient, with one chunk of logits at a time.

Backward takes over forward's last chunk, as logits or as exponentials, and makes the others
again. The loss's one collective follows the last chunk, so ranks need not agree on the rows that
they skip.
"""

from typing import Any, cast

import torch
from torch import Tensor
from torch.compiler import is_compiling

from ...kernels.internals import graph_is_retained
from ...kernels.loss.options import is_ignored
from .._library import step
from ..loss import rows as loss
from ..loss.checks import refuse_second_derivative
from .chunks import slices, wanted_first
from .fused import projection_for
from .projection import (
    Head,
    Keep,
    Rows,
    heads_main_grad,
    heads_placeholder,
    select,
    summed_over_shards,
)


def _what_to_keep(tokens: int, head: Head, compiled: bool) -> Keep:
    if not (head.of_hidden or head.of_weight) or head.options.unrounded:  # `space` would round
        return Keep.NOTHING
    if not compiled:
        return Keep.ANY_FORM
    # The compiler must know what is saved: neither a varying number of rows, nor a varying form.
    return Keep.LOGITS if tokens <= 2 * head.chunk else Keep.NOTHING


def _fake_forward(hidden: Tensor, weight: Tensor, target: Tensor, *more: Any) -> tuple[Any, ...]:
    head = more[1]
    space = weight.new_empty(head.chunk, weight.size(0), dtype=head.dtype)
    kept = None if _what_to_keep(target.numel(), head, True) is Keep.NOTHING else space
    return *loss.empty_results(target, head.options), None, kept, None, None


@step("linear_loss", fake=_fake_forward)
def _forward(
    hidden: Tensor,
    weight: Tensor,
    target: Tensor,
    temperature: Tensor | None,
    head: Head,
    compiled: bool,
) -> tuple[
    Tensor, Tensor, Tensor | None, Tensor | None, Tensor | None, Tensor | None, Tensor | None
]:
    """The loss's three results, the peaks, and the last chunk's logits, factors and row numbers."""
    projection, target = projection_for(hidden, weight, target.numel(), head), target.contiguous()
    labels, temperature = target.view(-1), None if temperature is None else temperature.view(-1)
    peaks = labels.new_zeros((len(labels), 2), dtype=torch.float32) if head.with_peaks else None
    keep = _what_to_keep(len(labels), head, compiled)

    def statistics_of(rows: Rows, last: bool) -> Tensor:
        inputs, per_token = (
            projection.inputs(rows),
            (select(labels, rows), select(temperature, rows)),
        )
        found = projection.statistics(inputs, *per_token, keep if last else Keep.NOTHING)
        if peaks is not None:
            highest = projection.space[: len(inputs)].max(-1)
            peaks[rows] = torch.stack([each.float() for each in highest], -1)
        return found

    rows: Rows
    if chunks := slices(len(labels), head.chunk):
        parts = [statistics_of(each, each is chunks[-1]) for each in chunks]
        statistics, rows = torch.cat(parts) if len(parts) > 1 else parts[0], chunks[-1]
    else:
        statistics = loss.blank_statistics(labels, len(weight))
        wanted, few = ~is_ignored(labels, head.options), -(-head.chunk // 4)  # the last is kept
        rows = next(numbered := wanted_first(wanted, few, head.chunk, even=False))
        statistics.index_copy_(0, rows, statistics_of(rows, True))  # for all we know yet
        for rows in (others := list(numbered)):
            statistics.index_copy_(0, rows, statistics_of(rows, rows is others[-1]))
    statistics = statistics.view(*target.shape, statistics.size(1))
    results = loss.combine(statistics, target, head.options, head.group)
    if keep is Keep.NOTHING:
        return *results, peaks, None, None, None
    factors = projection.factors(results[1].view(-1, results[1].size(-1)), rows)
    return *results, peaks, projection.space, factors, rows if isinstance(rows, Tensor) else None


def _fake_backward(head: Head, compiled: bool, hidden: Tensor, weight: Tensor, *_: Any) -> Any:
    of_hidden = hidden.new_empty(hidden.shape) if head.of_hidden else None
    return of_hidden, weight.new_empty(weight.shape) if head.of_weight else None


@step("linear_loss_gradients", fake=_fake_backward)
def _backward(
    head: Head,
    compiled: bool,
    hidden: Tensor,
    weight: Tensor,
    kept: Tensor | None,
    factors: Tensor | None,
    kept_rows: Tensor | None,
    per_token: list[Tensor | None],  # as `loss.gradient` takes them
) -> tuple[Tensor | None, Tensor | None]:
    labels = cast(Tensor, per_token[0])
    projection = projection_for(hidden, weight, len(labels), head)
    main_grad = heads_main_grad(weight, head.accumulation_fusion) if head.of_weight else None
    if main_grad is not None and main_grad.dtype == torch.float32:
        projection.of_weight = main_grad
    if reusable := kept is not None and not compiled and not graph_is_retained():
        projection.space = kept

    chunks: Any = slices(len(labels), head.chunk)[::-1]
    if not chunks:
        upstreams = torch.stack([each for each in per_token[3:] if each is not None])
        wanted = upstreams.ne(0).any(0) & ~is_ignored(labels, head.options)
        first = head.chunk if kept_rows is None else kept_rows
        chunks = wanted_first(wanted, first, projection.most_rows_again())
    for rows in chunks:
        mine = [select(each, rows) for each in per_token]
        if kept is None:
            projection.project_again(rows, mine)
            continue
        inputs = projection.inputs(rows)
        gradient, kept = kept[: len(inputs)], None
        if factors is None:
            arguments: Any = *mine, head.options, reusable
            gradient = loss.gradient(gradient, *arguments)
        else:
            factors = (factors * mine[3]).masked_fill_(is_ignored(mine[0], head.options), 0)
        projection.add_gradients(rows, inputs, gradient, factors)
        del gradient  # it may be a second chunk

    of_hidden, of_weight = projection.of_hidden, projection.of_weight
    if of_hidden is not None:
        of_hidden = summed_over_shards(of_hidden, head).view(hidden.shape).to(hidden.dtype)
    if of_weight is None or main_grad is None:
        return of_hidden, None if of_weight is None else of_weight.to(weight.dtype)
    if of_weight is not main_grad:
        main_grad.add_(of_weight)
    return of_hidden, heads_placeholder(weight, compiled)


class PerToken(torch.autograd.Function):
    """Gives the loss, alone or with the entropy or the peaks."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, target: Tensor, temperature: Any, head: Head
    ) -> Any:
        results = _forward(hidden, weight, target, temperature, head, is_compiling())
        losses, normalizer, entropy, peaks, *kept = results
        ctx.save_for_backward(hidden, weight, target, temperature, normalizer, *kept)
        ctx.head, ctx.weight = head, weight  # saving may drop its attributes
        if peaks is not None:
            ctx.mark_non_differentiable(peaks)
        second = entropy if peaks is None else peaks
        return losses if second is None else (losses, second)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor, *second: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative()
        hidden, _, target, temperature, normalizer, *kept = ctx.saved_tensors
        given = target, temperature, upstream, second[0] if ctx.head.options.entropy else None
        per_token = [None if each is None else each.reshape(-1) for each in given]
        per_token.insert(2, normalizer.view(-1, normalizer.size(-1)))
        gradients = _backward(
            ctx.head, is_compiling(), hidden, ctx.weight, kept[0], kept[1], kept[2], per_token
        )
        return *gradients, None, None, None
