"""The routing kernels' twins. Each sum has one part, and ties fall as torch.topk lets them."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .routing_options import Decision, Routing, Statistics


def choose_experts(
    logits: Tensor, bias: Tensor | None, padding: Tensor | None, how: Routing, wanted: Statistics
) -> Decision:
    x = logits.flatten(0, -2).float()
    merits = x if how.score == "softmax" and not how.pre_softmax else _scores(x, how)
    merits = merits if bias is None else merits + bias
    if how.group_topk < how.groups:
        grouped = merits.unflatten(1, (how.groups, -1))
        totals = grouped.topk(how.topk // how.group_topk).values.sum(2)
        best = _marked(totals.topk(how.group_topk).indices, how.groups)
        merits = grouped.where(best[..., None], -torch.inf).flatten(1)
    chosen = merits.topk(how.topk).indices

    def summed(values: Tensor) -> Tensor:
        return _summed(values, padding, wanted.rows)

    shares = _shares(x, how)
    return Decision(
        _weights(x, chosen, how),
        chosen.int(),
        summed(shares) if wanted.balance else None,
        summed(_marked(shares.topk(how.topk).indices, x.size(1))) if wanted.balance else None,
        summed(x.logsumexp(1, keepdim=True).square())[..., 0] if wanted.z else None,
        summed(_marked(chosen, x.size(1))) if wanted.load else None,
    )


def choose_experts_backward(
    logits: Tensor,
    padding: Tensor | None,
    chosen: Tensor,
    d_weights: Tensor,
    d_shares: Tensor | None,
    d_z: Tensor | None,
    how: Routing,
    rows: int,
) -> Tensor:
    again = torch.is_grad_enabled()  # the result is differentiated in its turn
    with torch.enable_grad():
        logits = logits.view_as(logits) if again else logits.detach().requires_grad_()
        x = logits.flatten(0, -2).float()
        results, upstream = [_weights(x, chosen.long(), how)], [d_weights]
        if d_shares is not None:
            results.append(_summed(_shares(x, how), padding, rows))
            upstream.append(d_shares[:1])
        if d_z is not None:
            results.append(_summed(x.logsumexp(1, keepdim=True).square(), padding, rows)[..., 0])
            upstream.append(d_z[:1])
        return torch.autograd.grad(results, logits, upstream, create_graph=again)[0]


def _scores(x: Tensor, how: Routing) -> Tensor:
    if how.score == "softmax":
        return x.softmax(1)
    return x.sigmoid() if how.score == "sigmoid" else F.softplus(x).sqrt()


def _normalized(scores: Tensor) -> Tensor:
    return scores / (scores.sum(1, keepdim=True) + 1e-20)


def _shares(x: Tensor, how: Routing) -> Tensor:
    return _scores(x, how) if how.score == "softmax" else _normalized(_scores(x, how))


def _weights(x: Tensor, chosen: Tensor, how: Routing) -> Tensor:
    if how.score == "softmax" and not how.pre_softmax:
        return x.gather(1, chosen).softmax(1) * how.scale
    scores = _scores(x, how).gather(1, chosen)
    return (scores if how.score == "softmax" or how.topk == 1 else _normalized(scores)) * how.scale


def _marked(indices: Tensor, width: int) -> Tensor:
    return indices.new_zeros((len(indices), width), dtype=torch.bool).scatter_(1, indices, True)


def _summed(values: Tensor, padding: Tensor | None, rows: int) -> Tensor:
    values = values if padding is None else values.masked_fill(padding[:, None], 0)
    return values.unflatten(0, (-1, rows)).sum(0, keepdim=True)
