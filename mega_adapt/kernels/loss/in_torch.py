"""The loss kernels in plain torch, for CPU tensors. The formulas are in the Triton files."""

import torch

from .formula import FAR, LOWEST, Formula, bad_labels, is_ignored


def _transformed(logits: torch.Tensor, formula: Formula) -> torch.Tensor:
    """x in fp32 for the columns that are not padding. It may be a view of the logits."""
    x = logits[..., : max(formula.vocab_size - formula.shard_start, 0)].float().contiguous()
    if formula.scale is not None:
        x = x * formula.scale
    if formula.softcap is not None:
        x = formula.softcap * torch.tanh(x / formula.softcap)
    return x


def _label_column(
    target: torch.Tensor, formula: Formula, width: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """A column to index with, and whether it really is the label's."""
    column = target.long()[..., None] - formula.shard_start
    return column.clamp(0, width - 1), (column >= 0) & (column < width)


def shard_statistics(logits: torch.Tensor, target: torch.Tensor, formula: Formula) -> torch.Tensor:
    x = _transformed(logits, formula)
    zero = x.new_zeros(target.shape)
    peak, total, moment, picked, gap = zero + LOWEST, zero, zero, zero, zero
    if x.size(-1):
        column, here = _label_column(target, formula, x.size(-1))
        picked = x.gather(-1, column).where(here, 0.0).squeeze(-1)
        peak = x.amax(-1).clamp(min=LOWEST)
        below = x - peak[..., None]
        if formula.smoothing is not None:
            gap = (below / -formula.vocab_size).sum(-1)
        if formula.entropy:
            moment = -(below.exp() * below.clamp(min=-FAR)).sum(-1)
        total = below.exp_().sum(-1)
    width, bad = zero + logits.size(-1), bad_labels(target, formula).float()
    return torch.stack([peak, total, moment, picked, gap, width, bad], -1)


def combined_loss(
    statistics: torch.Tensor, target: torch.Tensor, formula: Formula
) -> list[torch.Tensor]:
    peaks, totals, moments, picked, gaps, widths, _ = statistics.unbind(-1)
    peak = peaks.amax(0)
    total = (totals * (peaks - peak).exp()).sum(0)
    moment = ((moments + totals * (peak - peaks).clamp(max=FAR)) * (peaks - peak).exp()).sum(0)
    distance = peak - picked.sum(0)
    if formula.smoothing is not None:
        remaining = formula.vocab_size - (widths.cumsum(0) - widths)
        shares = remaining.clamp(min=0).minimum(widths) / formula.vocab_size
        gap = (gaps + shares * (peak - peaks.where(shares > 0, peak))).sum(0)
        distance = (1 - formula.smoothing) * distance + formula.smoothing * gap
    loss = total.log() + distance
    if formula.z_loss is not None:
        loss += formula.z_loss * (peak + total.log()).square()
    ignored = is_ignored(target, formula)
    results = [loss.masked_fill_(ignored, 0.0), torch.stack([peak, total, moment], -1)]
    if formula.entropy:
        results.append((total.log() + moment / total).masked_fill_(ignored, 0.0))
    return results


def whole_loss(logits: torch.Tensor, target: torch.Tensor, formula: Formula) -> list[torch.Tensor]:
    return combined_loss(shard_statistics(logits, target, formula)[None], target, formula)


def gradient(
    logits: torch.Tensor,
    target: torch.Tensor,
    normalizer: torch.Tensor,
    upstream: torch.Tensor,
    entropy_upstream: torch.Tensor | None,
    formula: Formula,
    overwrite: bool = False,
) -> torch.Tensor:
    x = _transformed(logits, formula)
    real_width, smoothing = x.size(-1), formula.smoothing or 0.0
    peak, total, moment = normalizer.split(1, -1)
    result = (x - peak).exp_().div_(total)
    if formula.z_loss is not None:
        result *= 1 + 2 * formula.z_loss * (peak + total.log())
    if real_width:
        column, here = _label_column(target, formula, real_width)
        result.scatter_add_(-1, column, here.float() * (smoothing - 1))
    if smoothing:
        result -= smoothing / formula.vocab_size
    result *= upstream[..., None] * (formula.scale or 1.0)
    if entropy_upstream is not None:
        below = x - peak
        factor = entropy_upstream[..., None] / total * (formula.scale or 1.0)
        result -= below.exp() * (below.clamp(min=-FAR) + moment / total) * factor
    if formula.softcap is not None:
        result *= 1 - (x / formula.softcap).square()
    out = logits if overwrite else logits.new_empty(logits.shape)
    out[..., :real_width] = result.masked_fill_(is_ignored(target, formula)[..., None], 0.0)
    out[..., real_width:] = 0
    return out


def loss_and_gradient(
    logits: torch.Tensor, target: torch.Tensor, upstream: torch.Tensor, formula: Formula
) -> torch.Tensor:
    loss, normalizer = whole_loss(logits, target, formula)
    gradient(logits, target, normalizer, upstream, None, formula, overwrite=True)
    return loss
