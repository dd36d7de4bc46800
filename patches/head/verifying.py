"""Compares the fused head with stock's projection and loss, which take the tokens in pieces.

All ranks of the group make the same collectives here: they count the same calls and cut the same
pieces, and a difference is reduced over the group before it can stop one of them.
"""

import inspect
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from ..._engine import Record
from ...ops.head.per_token import PerToken
from ...ops.head.projection import Head
from .._megatron import verify
from .._megatron.difference import PIECE, norm_difference, tolerance


class Comparison(NamedTuple):
    record: Record
    head: Head
    group: dist.ProcessGroup
    hidden: Tensor
    weight: Tensor
    target: Tensor


def compare(call: Comparison, loss: Tensor) -> None:
    call = call._replace(hidden=call.hidden.detach(), weight=call.weight.detach())
    _judge(call, "losses", loss.detach(), _in_stock(call, None)[0])
    if (call.target < 0).any():
        verify.corrected(call.record, "negative labels are ignored")
    if loss.grad_fn is None:
        return

    def after_backward(_: object, upstream: tuple[Tensor, ...]) -> None:
        hook.remove()
        # The real weight gradient went into main_grad, among others, so ours runs again.
        hidden, weight = (each.detach().requires_grad_() for each in (call.hidden, call.weight))
        weight.main_grad = ours = torch.zeros_like(weight, dtype=torch.float32)  # type: ignore[attr-defined]
        with torch.enable_grad():
            head = call.head._replace(of_hidden=True, of_weight=True)
            PerToken.apply(hidden, weight, call.target, None, head).backward(upstream[0])
        _, of_hidden, of_weight = _in_stock(call, upstream[0])
        _judge(call, "hidden gradients", hidden.grad, of_hidden)  # type: ignore[arg-type]
        _judge(call, "weight gradients", ours, of_weight)

    hook = loss.grad_fn.register_hook(after_backward)


def _judge(call: Comparison, what: str, ours: Tensor, stock: Tensor) -> None:
    limit = tolerance(call.head.dtype)
    verify.judge(call.record, what, norm_difference(ours, stock), limit, call.head.group)


@torch.no_grad()
def _in_stock(call: Comparison, upstream: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    """The losses and, with `upstream`, the gradients of the hidden states and the weight."""
    from megatron.core import tensor_parallel

    stock = inspect.unwrap(tensor_parallel.vocab_parallel_cross_entropy)
    options = {"tp_group": call.group} if "tp_group" in inspect.signature(stock).parameters else {}
    head, parts = call.head, [call.hidden.contiguous()]
    if head.sequence_parallel:
        parts = [torch.empty_like(parts[0]) for _ in range(dist.get_world_size(call.group))]
        dist.all_gather(parts, call.hidden.contiguous(), call.group)
    hidden, weight = torch.cat(parts).flatten(0, -2).to(head.dtype), call.weight.to(head.dtype)
    labels, losses = call.target.view(-1), []
    of_hidden, of_weight = (torch.zeros_like(t, dtype=torch.float32) for t in (hidden, weight))
    step = max(8 * PIECE // len(weight), 1)
    for start in range(0, len(labels), step):
        rows = slice(start, start + step)
        logits = (hidden[rows] @ weight.t()).requires_grad_()
        with torch.enable_grad():
            scaled = logits.float() * (head.options.scale or 1.0)
            loss = stock(scaled, labels[rows], **options).where(labels[rows] >= 0, 0.0)
        losses.append(loss.detach())
        if upstream is not None:
            gradient = torch.autograd.grad(loss, logits, upstream.reshape(-1)[rows])[0]
            of_hidden[rows] = gradient @ weight
            of_weight.addmm_(gradient.t().float(), hidden[rows].float())
    if upstream is not None and head.group is not None and head.sums_shards:
        dist.all_reduce(of_hidden, group=call.group)
    mine = of_hidden.chunk(len(parts))[dist.get_rank(call.group) % len(parts)]
    return torch.cat(losses).view_as(call.target), mine.view_as(call.hidden), of_weight
