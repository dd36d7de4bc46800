"""Reads the buckets' norms once, reports them as Megatron does, and stops every rank together."""

import itertools
import math
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from ...ops import buckets as _buckets
from .state import GroupState

# A finding is one number, so that a maximum over ranks keeps it whole. 0 means that all is well.
_BUCKETS_PER_RANK, _KINDS = 2**20, 2
_INF, _NAN = 1, 2


class _Measured(NamedTuple):
    """Stands for a bucket's `grad_data` in Megatron's check."""

    value: Tensor

    def norm(self, p: int) -> Tensor:
        return self.value


def judge(reductions: Sequence[GroupState], peers: Sequence[dist.ProcessGroup] | None) -> None:
    """Checks these groups' gradients. With `peers`, a fault stops every rank that they reach."""
    from megatron.core.rerun_state_machine import get_rerun_state_machine

    unread = [each for each in reductions if each.squares]
    if not (unread or peers):
        return
    squares = [square for each in unread for square in each.squares]
    firsts = itertools.accumulate((len(each.squares) for each in unread), initial=0)
    places = sorted(zip(unread, firsts, strict=False), key=lambda place: place[0].started_at)
    for reduction in unread:
        reduction.squares = []
    machine = get_rerun_state_machine()
    values = _buckets.norms(squares) if squares else torch.zeros(0, device="cuda")
    # A capture cannot read. From 0.21, the machine validates captured values after each replay,
    # so only then do we know whether it will stop the other ranks.
    capturing = _is_captured(values)
    we_stop = peers is not None and (capturing or not _stops_every_rank(machine, alone=not peers))
    if we_stop:
        values = torch.cat([values.double(), _worst_finding(values, peers or ())])
    # The GPU idles from the read until the optimizer starts, so all that can be is made before it.
    device = values.device if capturing else "cpu"
    norms = torch.empty(len(squares), device=device, dtype=torch.float32)
    buckets = [SimpleNamespace(grad_data=_Measured(norm)) for norm in norms.unbind()]
    values = values.to(device)
    norms.copy_(values[: len(norms)])
    for reduction, first in places:
        _validate(reduction, buckets[first : first + len(reduction.group.buckets)], first)
    if we_stop and capturing:
        machine.validate_result(
            values[-1],
            lambda finding: not _stops_every_rank(machine, alone=False) and _raise_finding(finding),
            "another rank's gradients",
        )
    elif we_stop:
        _raise_finding(values[-1])


def judge_at_once(reduction: GroupState) -> None:
    """After the reduction, which has brought the other ranks' faults here."""
    from megatron.core.rerun_state_machine import get_rerun_state_machine

    group = reduction.group
    judge([reduction], peers=None)
    if not group.ddp_config.check_for_nan_in_grad or _is_captured(group.buckets[0].grad_data):
        return
    sums = [_buckets.scale_and_square(bucket.grad_data, 1.0) for bucket in group.buckets]
    are_finite = _buckets.norms(sums).isfinite().all()
    if not (are_finite or _stops_every_rank(get_rerun_state_machine(), alone=False)):
        raise RuntimeError(
            f"The reduced gradients have a NaN or inf, so rank {dist.get_rank()} stops before the "
            "optimizer step."
        )


def _is_captured(tensor: Tensor) -> bool:
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()


def _stops_every_rank(machine: Any, alone: bool) -> bool:
    """When it validates, it reruns the step everywhere, and must see only the culprit fail.

    It validates nothing in a job's first iteration. All ranks' machines are in the same state.
    """
    from megatron.core.rerun_state_machine import RerunMode, RerunState

    if machine.get_mode() == RerunMode.DISABLED:
        return alone  # it raises on the culprit
    return machine.get_mode() == RerunMode.VALIDATE_RESULTS and (
        machine.first_iteration_complete or machine.state != RerunState.INITIAL_RUN
    )


def _worst_finding(norms: Tensor, peers: Sequence[dist.ProcessGroup]) -> Tensor:
    start = _KINDS * dist.get_rank() * _BUCKETS_PER_RANK
    stop = start + _KINDS * len(norms)
    places = torch.arange(
        start + _INF, stop + _INF, _KINDS, dtype=torch.float64, device=norms.device
    )
    findings = (places + norms.isnan()) * ~norms.isfinite()
    worst = torch.nn.functional.pad(findings, (0, 1)).amax(0, True)
    for ranks in peers:  # those who gave us `peers` say why all their ranks arrive
        dist.all_reduce(worst, dist.ReduceOp.MAX, ranks)
    return worst


def _validate(reduction: GroupState, buckets: Sequence[SimpleNamespace], first: int) -> None:
    """Megatron's own check makes the calls, as rerun checkpoints store their wording and order."""
    group = reduction.group
    try:
        type(group).check_grads(
            SimpleNamespace(buckets=buckets),
            check_for_nan_or_inf=group.ddp_config.check_for_nan_in_grad,
            check_for_large=group.ddp_config.check_for_large_grads,
        )
    except RuntimeError as error:
        # Its message counts within the group, so it nearly always says #0.
        for index, bucket in enumerate(group.buckets):
            norm = buckets[index].grad_data.value
            if bucket.params_list and not norm.is_cuda and not math.isfinite(norm):
                ends = dict.fromkeys(reduction.name_of(bucket.params_list[end]) for end in (0, -1))
                held = " to ".join(ends)
                error.add_note(f"Over this rank's model, it is bucket #{first + index}: {held}.")
        raise


def _raise_finding(finding: Tensor) -> bool:
    if not finding:
        return False
    place, kind = divmod(int(finding) - 1, _KINDS)
    rank, bucket = divmod(place, _BUCKETS_PER_RANK)
    raise RuntimeError(
        f"Rank {rank} found {'NaN' if kind + 1 == _NAN else 'Inf'} in local grad norm for bucket "
        f"#{bucket} in backward pass, so rank {dist.get_rank()} stops before the optimizer step."
    )
