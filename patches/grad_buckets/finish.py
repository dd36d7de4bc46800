"""Ends a step's reductions, and gives one verdict for all that end together."""

import contextlib
import math
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist

from ..._engine import Record
from .._megatron.overrides import overriding
from . import order, verdict, verifying
from .groups import groups_of, process_groups_of, reduces_on_own_stream, state_of

# The model chunks that the running `finalize_model_grads` has yet to judge.
_together = SimpleNamespace(chunks=[])


def of_group(original: Callable[..., None], record: Record) -> Callable[..., None]:
    def finish_grad_sync(self: Any, force_all_reduce: bool | None) -> None:
        state, ours = state_of(self), record.takes()
        order.refuse_latecomer(self)
        if ours and state.step.in_flight:
            with overriding(self, start_grad_sync=lambda **_: None):
                original(self, force_all_reduce=force_all_reduce)
        else:
            order.start_if_due(self, force_all_reduce)
            with order.naming_unused(self):
                original(self, force_all_reduce=force_all_reduce)
        if ours and reduces_on_own_stream(self):  # 0.16 makes the default stream wait instead
            torch.cuda.current_stream().wait_stream(self.communication_stream)
        verifying.compare_reduced(self)
        if state.caller_reads:
            return
        state.step.in_flight = False
        if state.squares:
            stops = self.ddp_config.check_for_nan_in_grad
            verdict.judge([self], process_groups_of(self) if stops else None)

    return finish_grad_sync


def of_model_chunk(original: Callable[..., None], record: Record) -> Callable[..., None]:
    def finish_grad_sync(self: Any, force_all_reduce: bool | None) -> None:
        states = [state_of(group) for group in groups_of(self)]
        ours = record.takes() or any(state.squares or state.step.due for state in states)
        if ours and self.ddp_config.overlap_grad_reduce:
            order.start_the_rest(self, force_all_reduce)
        with contextlib.ExitStack() as overrides:
            for state in states:
                overrides.enter_context(overriding(state, caller_reads=True))
            original(self, force_all_reduce=force_all_reduce)
        for state in states:
            state.step.in_flight = False
        if self not in _together.chunks:
            if ours or any(state.squares for state in states):
                _judge([self])
        elif self is _together.chunks[-1]:
            _judge_together()

    return finish_grad_sync


def of_all_chunks(original: Callable[..., None], record: Record) -> Callable[..., None]:
    def finalize_model_grads(model: Sequence[Any], **arguments: Any) -> None:
        chunks = [chunk for chunk in model if hasattr(chunk, "bucket_groups")]
        with overriding(_together, chunks=chunks):
            original(model, **arguments)
            _judge_together()  # in case the last chunk's class has a `finish_grad_sync` of its own

    return finalize_model_grads


def _judge_together() -> None:
    chunks, _together.chunks = _together.chunks, []
    if chunks:
        _judge(chunks)


def _judge(chunks: list[Any]) -> None:
    checked = [chunk for chunk in chunks if chunk.ddp_config.check_for_nan_in_grad]
    groups = [group for chunk in chunks for group in groups_of(chunk)]
    verdict.judge(groups, _peers(checked) if checked else None)


def _is_a_stage(module: Any) -> bool:
    """Float16Module has `set_input_tensor` whatever it wraps, so what it wraps decides."""
    from megatron.core.transformer.module import Float16Module

    inner = module.module if isinstance(module, Float16Module) else module
    return hasattr(inner, "set_input_tensor")


def _peers(chunks: list[Any]) -> list[dist.ProcessGroup]:
    """The process groups that, in turn, carry a verdict to every rank that holds this model."""
    axes: list[Any] = []
    for chunk in chunks:
        axes += [chunk.dp_cp_group, chunk.tp_group, getattr(chunk, "gtp_remat_group", None)]
        # A module that lives on one stage, such as a value head, has no peers on the others.
        staged = getattr(chunk.config, "pipeline_model_parallel_size", 1) > 1
        if staged and _is_a_stage(chunk.module):
            axes += chunk.pp_group if isinstance(chunk.pp_group, list) else [chunk.pp_group]
    axes = [axis for axis in dict.fromkeys(axes) if axis is not None and axis.size() > 1]
    if len(axes) > 1 and math.prod(axis.size() for axis in axes) == dist.get_world_size():
        return [dist.distributed_c10d._get_default_group()]
    return axes
