"""The loss kernels in plain torch, for CPU tensors. The formulas are in the Triton files."""

from typing import Any

import torch
from torch import Tensor

from .options import FAR, LOWEST, Options, Results, faults, is_ignored


def _transformed(logits: Tensor, options: Options) -> Tensor:
    """x in fp32 for the columns that are not padding. It may be a view of the logits."""
    x = logits[..., : max(options.vocab_size - options.shard_start, 0)].float().contiguous()
    if options.scale is not None:
        x = x * options.scale
    if options.softcap is not None:
        x = options.softcap * torch.tanh(x / options.softcap)
    return x


def _label_column(target: Tensor, options: Options, width: int) -> tuple[Tensor, Tensor]:
    """A column to index with, and whether it really is the label's."""
    column = target.long()[..., None] - options.shard_start
    return column.clamp(0, width - 1), (column >= 0) & (column < width)


def shard_statistics(
    logits: Tensor,
    target: Tensor,
    temperature: Tensor | None,
    copy: Tensor | None,
    options: Options,
) -> Tensor:
    if copy is not None:
        copy.copy_(logits)
    x = _transformed(logits, options)
    if temperature is not None:
        x = x / temperature[..., None]
    zero = x.new_zeros(target.shape)
    peak, total, moment, picked, gap = zero + LOWEST, zero, zero, zero, zero
    if x.size(-1):
        column, here = _label_column(target, options, x.size(-1))
        picked = x.gather(-1, column).where(here, 0.0).squeeze(-1)
        peak = x.amax(-1).clamp(min=LOWEST)
        below = x - peak[..., None]
        if options.smoothing is not None:
            gap = (below / -options.vocab_size).sum(-1)
        if options.entropy:
            moment = -(below.exp() * below.clamp(min=-FAR)).sum(-1)
        total = below.exp_().sum(-1)
    width, fault = zero + logits.size(-1), faults(target, temperature, options)
    return torch.stack([peak, total, moment, picked, gap, width, fault], -1)


def combined_loss(statistics: Tensor, target: Tensor, options: Options) -> Results:
    peaks, totals, moments, picked, gaps, widths, _ = statistics.unbind(-1)
    peak = peaks.amax(0)
    total = (totals * (peaks - peak).exp()).sum(0)
    moment = ((moments + totals * (peak - peaks).clamp(max=FAR)) * (peaks - peak).exp()).sum(0)
    distance = peak - picked.sum(0)
    if options.smoothing is not None:
        remaining = options.vocab_size - (widths.cumsum(0) - widths)
        shares = remaining.clamp(min=0).minimum(widths) / options.vocab_size
        gap = (gaps + shares * (peak - peaks.where(shares > 0, peak))).sum(0)
        distance = (1 - options.smoothing) * distance + options.smoothing * gap
    loss = total.log() + distance
    if options.z_loss is not None:
        loss += options.z_loss * (peak + total.log()).square()
    ignored = is_ignored(target, options)
    entropy = (total.log() + moment / total).masked_fill_(ignored, 0.0) if options.entropy else None
    return loss.masked_fill_(ignored, 0.0), torch.stack([peak, total, moment], -1), entropy


def whole_loss(logits: Tensor, target: Tensor, *more: Any) -> Results:
    return combined_loss(shard_statistics(logits, target, *more)[None], target, more[-1])


def gradient(
    logits: Tensor, per_token: tuple[Any, ...], options: Options, overwrite: bool
) -> Tensor:
    target, temperature, normalizer, upstream, entropy_upstream = per_token
    x = capped = _transformed(logits, options)
    slope = options.scale or 1.0
    if temperature is not None:
        x, slope = x / temperature[..., None], slope / temperature[..., None]
    real_width, smoothing = x.size(-1), options.smoothing or 0.0
    peak, total, moment = normalizer.split(1, -1)
    result = (x - peak).exp_().div_(total)
    if options.z_loss is not None:
        result *= 1 + 2 * options.z_loss * (peak + total.log())
    if real_width:
        column, here = _label_column(target, options, real_width)
        result.scatter_add_(-1, column, here.float() * (smoothing - 1))
    if smoothing:
        result -= smoothing / options.vocab_size
    result *= upstream[..., None] * slope
    if entropy_upstream is not None:
        below = x - peak
        factor = entropy_upstream[..., None] / total * slope
        result -= below.exp() * (below.clamp(min=-FAR) + moment / total) * factor
    if options.softcap is not None:
        result *= 1 - (capped / options.softcap).square()
    out = logits if overwrite else logits.new_empty(logits.shape)
    out[..., :real_width] = result.masked_fill_(is_ignored(target, options)[..., None], 0.0)
    out[..., real_width:] = 0
    return out


def loss_and_gradient(logits: Tensor, target: Tensor, upstream: Tensor, options: Options) -> Tensor:
    loss, normalizer, _ = whole_loss(logits, target, None, None, options)
    gradient(logits, (target, None, normalizer, upstream, None), options, overwrite=True)
    return loss
