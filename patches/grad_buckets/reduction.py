"""One bucket group's step: reset, fill, wait for its turn, start, finish."""

import weakref
from collections.abc import Callable
from time import perf_counter_ns
from typing import Any, ClassVar

import torch
from torch import Tensor

from ..._engine import Record, owner
from ...ops import buckets as _buckets
from .._megatron.overrides import overriding
from .._megatron.taking_part import is_expected
from . import collectives, second_finish, verdict, verifying
from .state import GroupState

Method = Callable[..., None]


class Reduction(GroupState):
    """Its methods are in the order in which they run."""

    # Read only to refuse an unused parameter that would mix up two models' collectives.
    alive: ClassVar[weakref.WeakSet["Reduction"]] = weakref.WeakSet()

    def __init__(self, group: Any) -> None:
        super().__init__(group)
        self.order: list[Reduction] | None = None  # those that take turns with it, once agreed
        self.alive.add(self)

    def take_turn(self, force_all_reduce: bool | None) -> None:
        """It is full, but starts after those before it, which other ranks may have started."""
        self.due, self.counting = True, False
        for other in self.order or ():
            if other.due and not other.begun:
                other.group.start_grad_sync(force_all_reduce=force_all_reduce)
                other.took_turn_at = other.started_at
            if not other.begun:
                break
        if not self.begun:  # a later hook may start it, on another stream
            self.filled = torch.cuda.current_stream().record_event()

    def start(self, stock: Method, record: Record, force_all_reduce: bool | None) -> None:
        group, ours = self.group, record.takes(collectives.why_stock(self.group, stock))
        if ours and self.starts_last and not self.finishing:
            self.due = True
            return
        if self.leftovers is not None:
            self.leftovers.look()
        if self.filled is not None:
            torch.cuda.current_stream().wait_event(self.filled)
        if ours and group.grad_reduce_handle is None:
            self._send(stock, record, force_all_reduce)
        else:
            if group.grad_reduce_handle is None:
                verifying.keep_in_step(group, stock, record, force_all_reduce)
            # Stock may finish the previous group from here, which is no place for a verdict.
            previous = getattr(group, "previous_grad_reduce_bucket_group", None) or group
            with overriding(reduction_of(previous), finishing=True):
                stock(group, force_all_reduce=force_all_reduce)
        self.begun = self.in_flight = True
        self.started_at = perf_counter_ns()
        if not group.ddp_config.overlap_grad_reduce:
            verifying.compare_reduced(self, record)
            # Without overlap a script need not finish, and its optimizer would come next.
            may_be_last = self.ddp is not None and not (self.finishing or self.was_ever_finished)
            if may_be_last and self.squares:
                verdict.judge_at_once(self)

    def _send(self, stock: Method, record: Record, force_all_reduce: bool | None) -> None:
        group, config = self.group, self.group.ddp_config
        if self.squares:  # a script that stops finishing learns of a NaN late, rather than never
            record.note("gradients were checked late: finish_grad_sync did not follow the start")
            verdict.judge([self], peers=None)
        collectives.collect_gradients(group)
        twin = verifying.twin_if_due(group, record)
        self.measure()
        if twin is not None:
            verifying.reduce_twin(self, twin, stock, record, force_all_reduce)
        if config.overlap_grad_reduce and config.num_distributed_optimizer_instances > 1:
            self.stream = group.communication_stream
        elif self.stream is not None:  # fp32 accumulation: free the scratch of those before
            for other in reductions_of(self.ddp):
                if other.works and other.stream is self.stream:
                    other._drain()
        if self.stream is not None:
            self.stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self.stream):
            self.works = collectives.send(group, stock, force_all_reduce)
        group.grad_reduce_handle = self if collectives.is_asynchronous(config) else None

    def measure(self) -> None:
        """One pass over each bucket at most, for its norm and its scale."""
        config = self.group.ddp_config
        for bucket in self.group.buckets:
            scale = bucket.gradient_scaling_factor
            if config.check_for_nan_in_grad or config.check_for_large_grads:
                self.squares.append(_buckets.scale_and_square(bucket.grad_data, scale))
            elif scale != 1:
                bucket.grad_data.detach().mul_(scale)

    def take_late_gradient(self, parameter: Tensor) -> None:
        overlaps = self.group.ddp_config.overlap_grad_reduce
        if not self.in_flight:
            self.latecomer = parameter  # harmless, unless the step is finished again
            if self.leftovers is not None:
                self.leftovers.look(in_backward=True)
        elif overlaps or not all(map(collectives.is_repeatable, groups_of(self.ddp))):
            raise RuntimeError(f"{self.name_of(parameter)} {second_finish.TOO_LATE}")
        else:  # the finish reduces all groups again, whichever of them this rank's backward fills
            for other in reductions_of(self.ddp):
                other.in_flight = False

    def finish(self, stock: Method, record: Record, force_all_reduce: bool | None) -> None:
        group, caller_judges, ours = self.group, self.finishing, record.takes()
        repeats = ours and not caller_judges and second_finish.is_one([self])
        if not (once := collectives.is_reduced_once(group)):
            self.latecomer = None  # its gradient is reduced now
        with overriding(self, finishing=True):
            if self.due and not self.begun:
                group.start_grad_sync(force_all_reduce=force_all_reduce)
            if ours and self.in_flight:
                with overriding(group, start_grad_sync=lambda **_: None):  # or it reduces twice
                    stock(group, force_all_reduce=force_all_reduce)
            elif ours and once and self.begun:
                group.param_gather_dispatched = False  # all that a second finish has to do
            elif ours and once and (unused := self.unused()):
                raise AssertionError(
                    f"This bucket group lacks a gradient: {self.name_of(unused[0])} has none. "
                    "DistributedDataParallel's finish_grad_sync counts it as zero; call that."
                )
            else:
                stock(group, force_all_reduce=force_all_reduce)
        if ours:  # with several optimizer instances, 0.16 makes the default stream wait instead
            self.wait()
        self.in_flight, self.was_ever_finished = False, True
        verifying.compare_reduced(self, record)
        if not caller_judges:
            # The ranks that reduced this group all measured it, and all must finish it.
            peers = collectives.process_groups_of(group)
            stops = group.ddp_config.check_for_nan_in_grad and (self.squares or is_expected(record))
            verdict.judge([self], peers if stops else None)
            if repeats:
                second_finish.refuse_if_wrong([self], peers)
            if ours:
                second_finish.remember([self])

    def wait(self) -> None:
        """Megatron's finish calls this, as we are the group's `grad_reduce_handle`."""
        if self.works:
            self._drain()
        if self.stream is not None:
            torch.cuda.current_stream().wait_stream(self.stream)

    def _drain(self) -> None:
        with torch.cuda.stream(self.stream):
            while self.works:
                self.works.pop(0).wait()

    def unused(self) -> list[Tensor]:
        counts = self.group.per_param_grad_ready_counts
        if len(counts) == len(self.group.params):
            return []
        return [p for bucket in self.group.buckets for p in bucket.params_list if p not in counts]


def reduction_of(group: Any) -> Reduction:
    return vars(group).get("_mega_adapt") or Reduction(group)


def groups_of(ddp: Any) -> list[Any]:
    return ddp.bucket_groups + ddp.expert_parallel_bucket_groups


def reductions_of(*chunks: Any) -> list[Reduction]:
    return [reduction_of(group) for chunk in chunks for group in groups_of(chunk)]


def review(ddp: Any, record: Record) -> None:
    """Steps aside if another library has replaced a method. The engine's check is too slow."""
    for group in groups_of(ddp)[:1]:
        methods = [*vars(type(group)).values(), type(ddp).finish_grad_sync]
        if methods != reduction_of(group).methods:
            reduction_of(group).methods = methods
            owner.review(record.feature)


def _adopt(ddp: Any) -> None:
    config, names = ddp.ddp_config, {param: name for name, param in ddp.module.named_parameters()}
    # Megatron adds deferred embedding gradients after the schedule has started the reductions.
    defers = any(getattr(part, "grad_output_buffer", None) is not None for part in ddp.modules())
    for groups in filter(None, (ddp.bucket_groups, ddp.expert_parallel_bucket_groups)):
        # Backward must never wait for a reduction: a rank with an unused parameter starts it
        # later, and may need this rank for another collective first. On a CPU, all waits block.
        on_gpu, overlaps = groups[0].buckets[0].grad_data.is_cuda, config.overlap_grad_reduce
        sums = overlaps and config.reduce_scatter_with_fp32_accumulation and len(groups) > 1
        stream = torch.cuda.Stream() if sums and on_gpu else None
        blocks = overlaps and config.num_distributed_optimizer_instances > 1 and not on_gpu
        for reduction in map(reduction_of, groups):
            reduction.ddp, reduction.names = ddp, names
            reduction.stream, reduction.starts_last = stream, defers or blocks


# What stands in for Megatron's methods. The second and third run for each parameter.


def on_reset(original: Method, record: Record) -> Method:
    def reset(self: Any, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        (reduction := reduction_of(self)).reset()
        if reduction.ddp is not None:
            review(reduction.ddp, record)
        record.takes()  # for the status

    return reset


def on_gradient(original: Callable[..., Method], record: Record) -> Callable[..., Method]:
    def _make_backward_post_hook(self: Any, param: Tensor) -> Method:
        accumulate, group = original(self, param), self.param_to_bucket_group.get(param)
        if group is None:
            return accumulate
        if (reduction := reduction_of(group)).ddp is None:
            _adopt(self)
            record.takes()  # for the status

        def hook(*unused: Any) -> None:
            if reduction.begun and record.takes():
                review(self, record)  # a `reset` that is not ours would leave `begun` set
                if record.enabled:
                    reduction.take_late_gradient(param)
            try:
                accumulate(*unused)
            except AssertionError as error:
                raise AssertionError(f"{reduction.name_of(param)}: {error}") from error

        return hook

    return _make_backward_post_hook


def on_ready(original: Method, record: Record) -> Method:
    def register_grad_ready(self: Any, *args: Any, **kwargs: Any) -> None:
        if not self.is_last_microbatch:
            return original(self, *args, **kwargs)
        reduction = reduction_of(self)
        reduction.touched_at = perf_counter_ns()
        # If Megatron's count completes the group, it calls start_grad_sync.
        reduction.counting = True
        try:
            original(self, *args, **kwargs)
        finally:
            reduction.counting = False

    return register_grad_ready


def on_start(original: Method, record: Record) -> Method:
    ready = record.feature.record("_ParamAndGradBucketGroup.register_grad_ready")

    def start_grad_sync(self: Any, force_all_reduce: bool | None) -> None:
        reduction = reduction_of(self)
        if reduction.counting and ready.takes() and reduction.order:
            return reduction.take_turn(force_all_reduce)
        reduction.start(original, record, force_all_reduce)

    return start_grad_sync
