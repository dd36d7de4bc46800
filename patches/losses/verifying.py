"""Compares one of our loss calls, and its backward, with stock's on a copy of the logits.

Where stock is known to be wrong, torch's own cross-entropy in float64 decides in its place.
All ranks of the group make the same collectives here: they count the same calls, cut the same
pieces, and branch only on the labels and on differences that were reduced over the group.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import cross_entropy

from ..._engine import Record
from ...kernels.loss.options import Options
from .._megatron import verify
from .._megatron.difference import PIECE, difference, tolerance

Loss = Callable[[Tensor, Tensor], Tensor]


class Comparison(NamedTuple):
    record: Record
    stock: Loss
    options: Options
    group: dist.ProcessGroup  # the one that stock reduces over


def compare(call: Comparison, logits: Tensor, target: Tensor, loss: Tensor) -> None:
    if not target.numel():
        return
    rows = logits.detach().clone(memory_format=torch.contiguous_format).view(-1, logits.size(-1))
    labels = target.view(-1)
    _compare(call, rows, labels, loss.detach().reshape(-1), None)
    if loss.grad_fn is None:
        return

    def after_backward(gradients: tuple[Tensor, ...], upstream: tuple[Tensor, ...]) -> None:
        hook.remove()  # frees the copy
        _compare(call, rows, labels, gradients[0].reshape(rows.shape), upstream[0].reshape(-1))

    hook = loss.grad_fn.register_hook(after_backward)


def _compare(
    call: Comparison, rows: Tensor, labels: Tensor, ours: Tensor, upstream: Tensor | None
) -> None:
    """`ours` holds the losses or, with `upstream`, the gradients."""
    what, allowed = "losses" if upstream is None else "gradients", tolerance(ours.dtype)
    step = max(PIECE // call.options.vocab_size, 1)
    for start in range(0, len(rows), step):
        part = slice(start, start + step)
        inputs = rows[part], labels[part], None if upstream is None else upstream[part]
        found = _difference_from(call.stock, call, ours[part], *inputs)
        if found > allowed and (faults := _stock_faults(call, *inputs)):
            found = _difference_from(_in_torch(call), call, ours[part], *inputs)
            for fault in faults if found <= allowed else ():
                verify.corrected(call.record, fault)
        verify.judge(call.record, what, found, allowed)


def _difference_from(
    reference: Loss,
    call: Comparison,
    ours: Tensor,
    rows: Tensor,
    labels: Tensor,
    upstream: Tensor | None,
) -> float:
    """The largest on any rank, so that all of them go on alike."""
    with torch.set_grad_enabled(upstream is not None):
        leaf = rows.detach().requires_grad_(upstream is not None)
        # Stock overwrites its logits, and its fused loss wants [sequence, batch, vocabulary].
        loss = reference(leaf[:, None].clone(), labels[:, None]).view(-1)
    if upstream is None:
        found = difference(ours, loss, 1.0)
    else:
        (gradient,) = torch.autograd.grad(loss, leaf, upstream)
        columns = torch.arange(rows.size(1), device=rows.device) + call.options.shard_start
        # The label's entry is p - 1, which cancels. The others count down to a uniform p.
        floor = torch.where(columns == labels[:, None], 0.1, 1 / call.options.vocab_size)
        found = difference(ours, gradient, floor * upstream.abs()[:, None])
    return verify.largest_in(call.group, found)


def _stock_faults(
    call: Comparison, rows: Tensor, labels: Tensor, upstream: Tensor | None
) -> list[str]:
    sharded = dist.get_world_size(call.group) > 1
    whole = rows.size(1) == call.options.vocab_size
    smoothed = call.options.smoothing is not None
    faults = {
        "negative labels are ignored": bool((labels < 0).any()),
        "gathered logits are counted once": sharded and whole,
        "smoothing covers the whole vocabulary": smoothed and sharded,
        "smoothing stays finite": (
            smoothed and not sharded and upstream is None and _underflows(rows)
        ),
    }
    found = [fault for fault, applies in faults.items() if applies]
    fused = call.record.patch.name.startswith("fused")
    if not found and fused and upstream is not None and rows.dtype != torch.bfloat16:
        return ["gradients are not rounded to bf16"]
    return found


def _underflows(rows: Tensor) -> bool:
    """Stock takes the logarithm of each probability."""
    return bool(rows.float().softmax(-1).min() < torch.finfo(torch.float32).smallest_normal)


def _in_torch(call: Comparison) -> Loss:
    def loss(logits: Tensor, labels: Tensor) -> Tensor:
        whole, labels = logits.squeeze(1).double(), labels.squeeze(1).long().clamp(min=-1)
        if whole.size(1) != call.options.vocab_size:
            shards = [torch.empty_like(whole) for _ in range(dist.get_world_size(call.group))]
            dist.all_gather(shards, whole.detach(), call.group)
            shards[dist.get_rank(call.group)] = whole
            whole = torch.cat(shards, 1)
        each: dict[str, Any] = {"ignore_index": -1, "reduction": "none"}
        losses = cross_entropy(whole, labels, **each)
        if call.options.smoothing is not None:  # it can exceed 1, which torch refuses
            uniform = cross_entropy(whole, labels, label_smoothing=1.0, **each)
            losses = (1 - call.options.smoothing) * losses + call.options.smoothing * uniform
        return losses.float()

    return loss
