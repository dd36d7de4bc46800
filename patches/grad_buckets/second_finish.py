"""Stops a step that is finished twice, where that gives a wrong sum.

A script may also zero its gradients in its own way, and never call `zero_grad_buffer`. So we keep
a few of the values that each finish leaves, and see whether the next one builds on them.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor

from . import collectives

if TYPE_CHECKING:
    from .reduction import Reduction

TOO_LATE = (
    "got a gradient after its bucket's reduction began. "
    "Run every backward pass but a step's last under no_sync()."
)
_REDUCED_TWICE = (
    "A step was finished twice, so gradients that were already reduced were reduced again. That is "
    "wrong with the distributed optimizer, a per-token loss or expert parallelism. Call "
    "finish_grad_sync or finalize_model_grads only after a step's last backward pass, and "
    "zero_grad_buffer before its first."
)
_SAMPLE_SIZE = 1024


class Leftovers:
    """What a finish left in the bucket groups that were finished together."""

    def __init__(self, groups: Sequence[Any]) -> None:
        self._counts = [(group, group.per_param_grad_ready_counts) for group in groups]
        self._buckets = [
            bucket
            for group in groups
            if not (collectives.is_reduced_once(group) or collectives.is_repeatable(group))
            for bucket in group.buckets
        ]
        self._sample = self._sampled() if self._buckets else None
        self.were_kept: Tensor | None = None

    def are_of_this_step(self) -> bool:
        """Megatron's `reset` makes new counts, as does any that replaces it on one rank alone."""
        return all(group.per_param_grad_ready_counts is counts for group, counts in self._counts)

    def look(self, in_backward: bool = False) -> None:
        """The first look counts. Without a backward pass, new values were written by hand."""
        if self._sample is None or self.were_kept is not None or not self.are_of_this_step():
            return
        now, held = self._sampled(), self._sample != 0
        same = (held & (now == self._sample)).sum()
        # Backward has barely begun, but a fused product may have added to some of them already.
        gone = (held & (now == 0 if in_backward else now != self._sample)).sum()
        self.were_kept = held.any() & (same >= gone)

    def _sampled(self) -> Tensor:
        flat = (bucket.grad_data.detach() for bucket in self._buckets)
        stride = sum(bucket.grad_data.numel() for bucket in self._buckets) // _SAMPLE_SIZE | 1
        return torch.cat([each[::stride] for each in flat])


def remember(reductions: Sequence["Reduction"]) -> None:
    leftovers = Leftovers([reduction.group for reduction in reductions])
    for reduction in reductions:
        reduction.leftovers = leftovers


def is_one(reductions: Sequence["Reduction"]) -> bool:
    """Call it before the finish. The ranks answer alike, as they run the same loop."""
    found = [each.leftovers for each in reductions if each.leftovers is not None]
    for leftovers in found:
        leftovers.look()
    return any(leftovers.are_of_this_step() for leftovers in found)


def refuse_if_wrong(reductions: Sequence["Reduction"], peers: Sequence[dist.ProcessGroup]) -> None:
    late = [each.name_of(each.latecomer) for each in reductions if each.latecomer is not None]
    kept = [each.leftovers.were_kept for each in reductions if each.leftovers is not None]
    device = reductions[0].group.buckets[0].grad_data.device
    is_spoilt = late_on = 0
    if not (device.type == "cuda" and torch.cuda.is_current_stream_capturing()):
        mine = any(bool(each) for each in kept), bool(late) * (dist.get_rank() + 1)
        found = torch.tensor(mine, device=device)
        for ranks in peers:  # those who gave us `peers` say why all their ranks arrive
            dist.all_reduce(found, dist.ReduceOp.MAX, ranks)
        is_spoilt, late_on = found.tolist()
    if late or late_on:
        name = late[0] if late else f"A parameter on rank {late_on - 1}"
        raise RuntimeError(f"{name} {TOO_LATE}")
    if is_spoilt:
        raise RuntimeError(_REDUCED_TWICE)
