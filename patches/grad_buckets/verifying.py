"""Compares a group's norms and reduced gradients with stock's, which works on a copy of it."""

import contextlib
import copy
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ..._engine import verification
from ...ops._difference import PIECE, difference, sum_difference, tolerance
from ...ops.grads import buckets as _buckets
from . import GRAD_BUCKETS
from .groups import is_sharded, state_of

_START = GRAD_BUCKETS.record("_ParamAndGradBucketGroup.start_grad_sync")
# Squares of anything smaller underflow in fp32.
_LEAST_NORM = 1e-12


class Twin:
    """Made before a group is steered, so that it keeps the settings that stock would see."""

    def __init__(self, group: Any, stock_start: Callable[..., None], whole: bool | None) -> None:
        self.group, self.stock_start, self.whole = group, stock_start, whole
        self.twin = twin = copy.copy(group)
        twin.ddp_config = config = copy.copy(group.ddp_config)
        # A second check would disturb the rerun state machine.
        config.check_for_nan_in_grad = config.check_for_large_grads = False
        config.overlap_grad_reduce = False
        twin.previous_grad_reduce_bucket_group = None
        twin.cached_grad_buffer_shard_list = [None] * len(group.buckets)

    @contextlib.contextmanager
    def beside_our_pass(self) -> Iterator[None]:
        """Has stock reduce the gradients as they are before our pass."""
        if not verification.is_due(_START, self.group):
            yield
            return
        originals = self.twin.buckets
        self.twin.buckets = copies = [copy.copy(bucket) for bucket in originals]
        for bucket in copies:
            bucket.grad_data = bucket.grad_data.detach().clone()
            bucket.params_with_extra_main_grads = []
        yield
        state = state_of(self.group)
        if state.squares:
            _compare_norms(_buckets.norms(state.squares), [bucket.grad_data for bucket in copies])
        self.stock_start(self.twin, force_all_reduce=self.whole)
        state.unverified = [
            (self._reduced(ours), self._reduced(stock).clone())
            for ours, stock in zip(originals, copies, strict=True)
        ]

    def _reduced(self, bucket: Any) -> Tensor:
        if self.whole or not is_sharded(self.twin):
            return bucket.grad_data
        shards = bucket.grad_data.view(self.twin.intra_distributed_optimizer_instance_size, -1)
        return shards[self.twin.intra_distributed_optimizer_instance_rank]


def compare_reduced(group: Any) -> None:
    """Once our reduction has ended."""
    state = state_of(group)
    pairs, state.unverified = state.unverified, []
    for ours, stock in pairs:
        verification.judge(_START, "gradients", sum_difference(ours, stock), tolerance(ours.dtype))


def _compare_norms(ours: Tensor, gradients: Sequence[Tensor]) -> None:
    """Stock's norms are rounded to the gradients' type, so these are taken in float64."""
    for norm, gradient in zip(ours, gradients, strict=True):
        squares = [piece.double().square_().sum() for piece in gradient.split(PIECE)]
        true = torch.stack(squares).sum().float().sqrt()
        found = difference(norm, true, _LEAST_NORM).item()
        verification.judge(_START, "norms", found, tolerance(torch.float32))
        if true.isfinite() and true.to(gradient.dtype).isinf():
            verification.corrected(_START, "an fp16 norm does not overflow")
