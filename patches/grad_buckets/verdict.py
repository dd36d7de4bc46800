"""Reads the buckets' norms once, reports them as Megatron does, and stops every rank together."""

import math
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from ...ops.grads import buckets as _buckets
from . import GRAD_BUCKETS
from .groups import name_of, state_of

_START = GRAD_BUCKETS.record("_ParamAndGradBucketGroup.start_grad_sync")
# A finding is one number, so that a maximum over ranks keeps it whole. 0 means that all is well.
_BUCKETS_PER_RANK = 2**20


class _Unread(NamedTuple):
    group: Any
    config: Any
    first: int  # the place of its first bucket among those read together
    measured_at: int


class _Measured(NamedTuple):
    """Stands for a bucket's `grad_data` in Megatron's check."""

    value: Tensor

    def norm(self, p: int) -> Tensor:
        return self.value


def judge(
    groups: Sequence[Any], peers: Sequence[dist.ProcessGroup] | None, config: Any = None
) -> None:
    """Checks these groups' gradients. With `peers`, a NaN or inf stops every rank they reach."""
    from megatron.core.rerun_state_machine import get_rerun_state_machine

    unread, squares = [], list[Tensor]()
    for group in groups:
        if (state := state_of(group)).squares:
            unread.append(
                _Unread(group, config or group.ddp_config, len(squares), state.measured_at)
            )
            squares += state.squares
            state.squares = []
    if not squares and not peers:
        return
    machine = get_rerun_state_machine()
    we_stop = peers is not None and not _will_stop_every_rank(machine, alone=not peers)
    values = _buckets.norms(squares) if squares else torch.zeros(0, device="cuda")
    if we_stop:
        values = torch.cat([values.double(), _worst_finding(values, peers or ())])
    # A capture cannot read. From 0.21, the machine validates captured values after each replay.
    capturing = values.is_cuda and torch.cuda.is_current_stream_capturing()
    # The GPU idles from the read until the optimizer starts, so all that can be is made before it.
    norms = torch.empty(
        len(squares), device=values.device if capturing else "cpu", dtype=torch.float32
    )
    buckets = [SimpleNamespace(grad_data=_Measured(norm)) for norm in norms.unbind()]
    unread.sort(key=lambda entry: entry.measured_at)
    if not capturing:
        values = values.cpu()
    norms.copy_(values[: len(norms)])
    for entry in unread:
        _validate(entry, buckets[entry.first : entry.first + len(entry.group.buckets)])
    if we_stop and capturing:
        machine.validate_result(values[-1], _raise_finding, "another rank's gradients")
    elif we_stop:
        _raise_finding(values[-1])


def _will_stop_every_rank(machine: Any, alone: bool) -> bool:
    """When it validates, it reruns the step everywhere, and must see only the culprit fail.

    It validates nothing in a job's first iteration, which it cannot checkpoint.
    """
    from megatron.core.rerun_state_machine import RerunMode, RerunState

    if machine.get_mode() == RerunMode.DISABLED:
        return alone  # it raises on the culprit
    return machine.get_mode() == RerunMode.VALIDATE_RESULTS and (
        machine.first_iteration_complete or machine.state != RerunState.INITIAL_RUN
    )


def read_overdue(group: Any, config: Any) -> None:
    """A script that never finishes a reduction learns of a NaN late, rather than never."""
    if state_of(group).squares:
        _START.note("gradients were checked late: finish_grad_sync did not follow start_grad_sync")
        judge([group], peers=None, config=config)


def _validate(entry: _Unread, buckets: Sequence[SimpleNamespace]) -> None:
    """Megatron's own check makes the calls, as rerun checkpoints store their wording and order."""
    try:
        type(entry.group).check_grads(
            SimpleNamespace(buckets=buckets),
            check_for_nan_or_inf=entry.config.check_for_nan_in_grad,
            check_for_large=entry.config.check_for_large_grads,
        )
    except RuntimeError as error:
        # Its message counts within the group, so it nearly always says #0.
        for index, bucket in enumerate(entry.group.buckets):
            norm = buckets[index].grad_data.value
            if bucket.params_list and not norm.is_cuda and not math.isfinite(norm):
                ends = (name_of(bucket.params_list[end], entry.group) for end in (0, -1))
                held = " to ".join(dict.fromkeys(ends))
                error.add_note(
                    f"Over this rank's model, it is bucket #{entry.first + index}: {held}."
                )
        raise


def _worst_finding(norms: Tensor, peers: Sequence[dist.ProcessGroup]) -> Tensor:
    start = dist.get_rank() * _BUCKETS_PER_RANK
    places = torch.arange(start, start + len(norms), dtype=torch.float64, device=norms.device)
    findings = (2 * places + 1 + norms.isnan()) * ~norms.isfinite()
    worst = torch.nn.functional.pad(findings, (0, 1)).amax(0, keepdim=True)
    for process_group in peers:
        dist.all_reduce(worst, dist.ReduceOp.MAX, process_group)
    return worst


def _raise_finding(finding: Tensor) -> bool:
    if not finding:
        return False
    place, is_nan = divmod(int(finding) - 1, 2)
    rank, bucket = divmod(place, _BUCKETS_PER_RANK)
    raise RuntimeError(
        f"Rank {rank} found {'NaN' if is_nan else 'Inf'} in local grad norm for bucket #{bucket} "
        f"in backward pass, so rank {dist.get_rank()} stops before the optimizer step."
    )
