"""Stops a step that is finished twice, where that gives a wrong sum.

A script may also zero its gradients in its own way, and never call `zero_grad_buffer`. So we keep
a few of the values that each finish leaves, and see whether the next one builds on them.
"""

from collections.abc import Sequence

import torch
import torch.distributed as dist

from .state import GroupState, Leftovers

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


def remember(reductions: Sequence[GroupState]) -> None:
    leftovers = Leftovers([reduction.group for reduction in reductions])
    for reduction in reductions:
        reduction.leftovers = leftovers


def is_one(reductions: Sequence[GroupState]) -> bool:
    """Call it before the finish. The ranks answer alike, as they run the same loop."""
    found = [each.leftovers for each in reductions if each.leftovers is not None]
    for leftovers in found:
        leftovers.look()
    return any(leftovers.are_of_this_step() for leftovers in found)


def refuse_if_wrong(reductions: Sequence[GroupState], peers: Sequence[dist.ProcessGroup]) -> None:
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
