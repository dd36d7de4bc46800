"""Starts a group's reduction: our one pass over each bucket, then Megatron's own collectives.

Megatron's `start_grad_sync` gathers the gradients, calls `check_grads`, scales and communicates.
We take the place of `check_grads`, and switch off the later steps that we have made needless.
"""

import contextlib
import copy
import inspect
import numbers
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from ..._engine import Record, settings
from ..._engine.owner import is_megatrons
from ...ops._collectives import REDUCE_SCATTER
from ...ops.grads import buckets as _buckets
from .._megatron.overrides import overriding
from . import verdict, verifying
from .folding import nccl_can_scale
from .groups import clock, is_sharded, process_groups_of, reduces_on_own_stream, state_of


def with_one_pass(original: Callable[..., None], record: Record) -> Callable[..., None]:
    megatron = inspect.unwrap(original).__globals__

    def start_grad_sync(self: Any, force_all_reduce: bool | None) -> None:
        with contextlib.ExitStack() as overrides:
            if (previous := getattr(self, "previous_grad_reduce_bucket_group", None)) is not None:
                # fp32 accumulation finishes that group from here, in the middle of backward.
                overrides.enter_context(overriding(state_of(previous), caller_reads=True))
            if record.takes(_needs_stock(self)):
                verify = settings.current.verify
                twin = verifying.Twin(self, original, force_all_reduce) if verify else None
                _steer(self, megatron, overrides, twin)
            original(self, force_all_reduce=force_all_reduce)
        step = state_of(self).step
        step.begun = step.in_flight = True
        if not self.ddp_config.overlap_grad_reduce:
            verifying.compare_reduced(self)

    return start_grad_sync


def _needs_stock(group: Any) -> str | None:
    if not is_megatrons(group.check_grads):
        return "check_grads was replaced"
    if not all(isinstance(b.gradient_scaling_factor, numbers.Real) for b in group.buckets):
        return "the scaling factor is not a plain number"
    return _buckets.unsupported(*(bucket.grad_data for bucket in group.buckets))


def _steer(
    group: Any,
    megatron: dict[str, Any],
    overrides: contextlib.ExitStack,
    twin: verifying.Twin | None,
) -> None:
    def override(owner: Any, **values: Any) -> None:
        overrides.enter_context(overriding(owner, **values))

    stages, config, steered = (
        process_groups_of(group),
        group.ddp_config,
        copy.copy(group.ddp_config),
    )
    folded = nccl_can_scale(group)

    def in_place_of_check(**_: bool) -> None:
        with contextlib.nullcontext() if twin is None else twin.beside_our_pass():
            _pass_over_buckets(group, config, scales=not folded)
        for bucket in group.buckets:
            override(bucket, gradient_scaling_factor=1.0)
        if not stages:
            override(group, buckets=[])
        if reduces_on_own_stream(group):  # 0.16 waits for the default stream instead
            group.communication_stream.wait_stream(torch.cuda.current_stream())

    steered.check_for_nan_in_grad = True  # or we would not be called
    steered.average_in_collective = config.average_in_collective or folded
    if not stages:
        steered.reduce_scatter_with_fp32_accumulation = False
    elif is_sharded(group) and group.intra_distributed_optimizer_instance_size == 1:
        # With one rank to an optimizer instance, only the all-reduce across them is left.
        steered.use_distributed_optimizer = False
        override(group, num_optimizer_shards=None, data_parallel_group=stages[0])
    # Megatron never resets this global, and one model's choice would lose another's gradients.
    accumulating = megatron["reduce_scatter_with_fp32_accumulation"]
    if megatron["dist_reduce_scatter_func"] is accumulating and (
        not config.reduce_scatter_with_fp32_accumulation
    ):
        override(megatron, dist_reduce_scatter_func=getattr(dist, REDUCE_SCATTER))
    override(group, ddp_config=steered, check_grads=in_place_of_check)


def _pass_over_buckets(group: Any, config: Any, scales: bool) -> None:
    work = [(b.grad_data, b.gradient_scaling_factor if scales else 1.0) for b in group.buckets]
    if config.check_for_nan_in_grad or config.check_for_large_grads:
        verdict.read_overdue(group, config)
        state = state_of(group)
        state.squares = [_buckets.scale_and_square(gradient, scale) for gradient, scale in work]
        state.measured_at = next(clock)
        return
    for gradient, scale in work:
        if scale != 1:
            gradient.detach().mul_(scale)
