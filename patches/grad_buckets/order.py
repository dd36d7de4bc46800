"""Overlapped reductions start in one order on all ranks, whichever parameters each rank used.

A rank that skipped a bucket would pair its next one with the others' skipped one. So a group waits
for those before it, and one that lacks a gradient starts when backward is over.
"""

import contextlib
import hashlib
import json
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist

from ..._engine import Record
from .._megatron.overrides import overriding
from . import GRAD_BUCKETS
from .groups import clock, name_of, state_of

_READY = GRAD_BUCKETS.record("_ParamAndGradBucketGroup.register_grad_ready")


def starting_in_turn(original: Callable[..., None], record: Record) -> Callable[..., None]:
    """It runs for each parameter and microbatch, so its usual path is kept short."""
    is_ours = _READY.takes

    def register_grad_ready(self: Any, *args: Any, **kwargs: Any) -> None:
        if not self.is_last_microbatch:
            return original(self, *args, **kwargs)
        state = state_of(self)
        step = state.step
        step.last_ready_at = next(clock)
        may_complete = len(step.ready_counts) + 1 >= len(self.params)
        if not (is_ours() and may_complete and state.order):
            return original(self, *args, **kwargs)
        starts = []
        with overriding(self, start_grad_sync=lambda **options: starts.append(options)):
            original(self, *args, **kwargs)
        if starts:
            step.due = True
            for group in state.order:
                start_if_due(group, starts[0].get("force_all_reduce"))
                if not state_of(group).step.begun:
                    break

    return register_grad_ready


def start_if_due(group: Any, force_all_reduce: bool | None) -> None:
    step = state_of(group).step
    if step.due and not step.begun:
        group.start_grad_sync(force_all_reduce=force_all_reduce)
        step.begun = True


def start_the_rest(ddp: Any, force_all_reduce: bool | None) -> None:
    """After backward, starts the groups that still wait. Their unused parameters are zeros."""
    for groups, ranks in (
        (ddp.bucket_groups, ddp.dp_cp_group),
        (ddp.expert_parallel_bucket_groups, ddp.expt_dp_group),
    ):
        if not groups:
            continue
        agreed = state_of(groups[0]).order
        for group in agreed or groups:
            if _waits(group):
                # Later batches start as DDP's hooks do, which may have started it on other ranks.
                forced = force_all_reduce if group.is_first_batch else ddp.force_all_reduce
                group.start_grad_sync(force_all_reduce=forced)
        if agreed is None:
            _agree_on_order(groups, ranks)
        for group in groups:
            _excuse_unused(group)


def _waits(group: Any) -> bool:
    step = state_of(group).step
    if step.begun or group.grad_reduce_handle is not None:
        return False
    complete = step.ready_counts == group.golden_per_param_grad_ready_counts
    return step.due or group.is_first_batch or not complete


def _unused(group: Any) -> list[torch.Tensor]:
    counts = group.per_param_grad_ready_counts
    if len(counts) == len(group.params):
        return []
    return [p for bucket in group.buckets for p in bucket.params_list if p not in counts]


def _excuse_unused(group: Any) -> None:
    counts = group.per_param_grad_ready_counts
    # With no count at all, the schedule may be starting the reductions itself.
    if not (unused := _unused(group)) or (group.is_first_batch and not counts):
        return
    if not (state := state_of(group)).told_unused:
        state.told_unused = True
        name = name_of(unused[0], group)
        _READY.note(f"{name} got no gradient, so its bucket was reduced after backward")
    if group.is_first_batch:  # Megatron learns from these what to wait for in later batches
        counts.update(dict.fromkeys(unused, 1))


def _agree_on_order(groups: list[Any], ranks: dist.ProcessGroup) -> None:
    """Takes the order in which the first rank's groups became ready, through the job's store."""
    order = []
    if len(groups) > 1 and ranks.size() > 1 and dist.get_backend(ranks) not in ("fake", "mpi"):
        # The job's store, since a group that a framework has wrapped has none of its own.
        store = dist.distributed_c10d._get_default_store()
        sizes = [[bucket.grad_data.numel() for bucket in group.buckets] for group in groups]
        layout = repr((dist.get_process_group_ranks(ranks), sizes)).encode()
        key = f"mega_adapt/order/{hashlib.sha256(layout).hexdigest()}"
        # The first rank arrives, as every rank does in a model's first `finish_grad_sync`. An order
        # that is there from before a restart stays, since the others may have read it already.
        if ranks.rank() == 0:
            times = [(bool(_unused(group)), state_of(group).step.last_ready_at) for group in groups]
            mine = sorted(range(len(groups)), key=times.__getitem__)
            store.compare_set(key, "", json.dumps(mine))
        order = [groups[index] for index in json.loads(store.get(key))]
    for group in groups:
        state_of(group).order = order


@contextlib.contextmanager
def naming_unused(group: Any) -> Iterator[None]:
    """A group finished on its own cannot know that backward is over, so Megatron refuses."""
    try:
        yield
    except AssertionError as error:
        if group.is_first_batch or not (unused := _unused(group)):
            raise
        raise AssertionError(
            f"{error}: {name_of(unused[0], group)} has none. DistributedDataParallel's "
            "finish_grad_sync counts an unused parameter as zero; call that instead."
        ) from error


def refuse_latecomer(group: Any) -> None:
    """With overlap, Megatron reduces once a step, and would leave a later gradient unreduced."""
    reduces_again = group.is_first_batch and not getattr(group, "grad_reduce_finished", False)
    if (latecomer := state_of(group).step.latecomer) is not None and not reduces_again:
        raise _too_late(latecomer, group)


def _too_late(parameter: torch.Tensor, group: Any) -> RuntimeError:
    return RuntimeError(
        f"{name_of(parameter, group)} got a gradient after its bucket's reduction began. "
        "Run every backward pass but a step's last under no_sync()."
    )


def catching_late_gradients(original: Callable[..., Any], record: Record) -> Callable[..., Any]:
    is_ours = record.takes

    def _make_backward_post_hook(self: Any, param: torch.Tensor) -> Callable[..., None]:
        accumulate, group = original(self, param), self.param_to_bucket_group.get(param)
        if group is None:
            return accumulate
        state = state_of(group)
        state.module = self.module

        def hook(*unused: Any) -> None:
            if not is_ours():
                return accumulate(*unused)
            # `state.step` is quicker to ask, and may be the last step's.
            if state.step.begun and (step := state_of(group).step).begun:
                if group.ddp_config.overlap_grad_reduce:
                    if step.in_flight:
                        raise _too_late(param, group)
                    step.latecomer = param  # harmless, unless the step is finished again
                step.in_flight = False  # so `finish_grad_sync` reduces the new gradient
            try:
                accumulate(*unused)
            except AssertionError as error:
                raise AssertionError(f"{name_of(param, group)}: {error}") from error

        return hook

    return _make_backward_post_hook
