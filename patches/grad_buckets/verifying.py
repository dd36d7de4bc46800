"""Compares a group's norms and reduced gradients with stock's, which works on a copy of it."""

import copy
import inspect
from collections.abc import Callable
from typing import Any

import torch

from ..._engine import Record
from ...ops import buckets as _buckets
from .._megatron import verify
from .._megatron.difference import PIECE, difference, sum_difference, tolerance
from .._megatron.overrides import overriding
from .._megatron.taking_part import is_expected
from .collectives import is_sharded, reduce_scatter_for, shard_of
from .state import GroupState

START = "_ParamAndGradBucketGroup.start_grad_sync"
# Squares of anything smaller underflow in fp32.
_LEAST_NORM = 1e-12


def twin_if_due(group: Any, record: Record) -> Any:
    """A copy of the group. Its ranks all make one, since they count the same starts."""
    if not verify.is_due(record, group):
        return None
    twin = copy.copy(group)
    twin.ddp_config = config = copy.copy(group.ddp_config)
    # A second check would disturb the rerun state machine.
    config.check_for_nan_in_grad = config.check_for_large_grads = config.overlap_grad_reduce = False
    twin.previous_grad_reduce_bucket_group = None
    twin.cached_grad_buffer_shard_list = [None] * len(group.buckets)
    twin.buckets = [copy.copy(bucket) for bucket in group.buckets]
    for bucket in twin.buckets:
        bucket.grad_data = bucket.grad_data.detach().clone()
        bucket.params_with_extra_main_grads = []
    return twin


def reduce_twin(
    ours: GroupState, twin: Any, stock: Callable[..., None], record: Record, whole: bool | None
) -> None:
    # Stock's norms are rounded to the gradients' type, so these are taken in float64.
    for squares, bucket in zip(ours.squares, twin.buckets, strict=False):
        pieces = [piece.double().square().sum() for piece in bucket.grad_data.split(PIECE)]
        true = torch.stack(pieces).sum().float().sqrt()
        found = difference(_buckets.norms([squares])[0], true, _LEAST_NORM).item()
        verify.judge(record, "norms", found, tolerance(torch.float32))
        if true.isfinite() and true.to(bucket.grad_data.dtype).isinf():
            verify.corrected(record, "an fp16 norm does not overflow")
    _reduce(twin, stock, whole)
    for pair in zip(ours.group.buckets, twin.buckets, strict=True):
        sharded = is_sharded(twin) and not whole
        mine, stocks = (shard_of(twin, bucket) if sharded else bucket.grad_data for bucket in pair)
        ours.unverified.append((mine, stocks.clone()))


def keep_in_step(
    group: Any, stock: Callable[..., None], record: Record, whole: bool | None
) -> None:
    """For a rank that leaves the group to stock, and may be the only one."""
    if is_expected(record) and (twin := twin_if_due(group, record)) is not None:
        _reduce(twin, stock, whole)


def _reduce(twin: Any, stock: Callable[..., None], whole: bool | None) -> None:
    megatron = inspect.unwrap(stock).__globals__
    scatter = reduce_scatter_for(twin.ddp_config, megatron)
    with overriding(megatron, dist_reduce_scatter_func=scatter):
        stock(twin, force_all_reduce=whole)


def compare_reduced(ours: GroupState, record: Record) -> None:
    """Once our reduction has ended."""
    pairs, ours.unverified = ours.unverified, []
    for mine, stocks in pairs:
        found, start = sum_difference(mine, stocks), record.feature.record(START)
        verify.judge(start, "gradients", found, tolerance(mine.dtype))
