"""All that we know about one of Megatron's bucket groups."""

from collections.abc import Sequence
from time import perf_counter_ns
from typing import Any

import torch
from torch import Tensor

from . import collectives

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
        # Backward has barely begun, but a fused GEMM may have added to some of them already.
        gone = (held & (now == 0 if in_backward else now != self._sample)).sum()
        self.were_kept = held.any() & (same >= gone)

    def _sampled(self) -> Tensor:
        flat = (bucket.grad_data.detach() for bucket in self._buckets)
        stride = sum(bucket.grad_data.numel() for bucket in self._buckets) // _SAMPLE_SIZE | 1
        return torch.cat([each[::stride] for each in flat])


class GroupState:
    def __init__(self, group: Any) -> None:
        self.group, group._mega_adapt = group, self
        self.ddp: Any = None  # a group may also be used on its own
        self.names: dict[Tensor, str] = {}
        self.stream: Any = None  # where it is sent and awaited, if not on the caller's
        self.starts_last = False  # only once backward is over
        self.methods: list[Any] = []  # Megatron's, as they were at the last review
        self.counting = self.finishing = False  # inside register_grad_ready, finish_grad_sync
        self.was_ever_finished = False
        self.works: list[Any] = []
        self.squares: list[Tensor] = []  # a tensor per bucket, until the verdict reads them
        self.unverified: list[tuple[Tensor, Tensor]] = []  # our results, and stock's
        self.started_at = self.took_turn_at = 0
        self.reset()

    def reset(self) -> None:
        self.touched_at = perf_counter_ns()  # now, or when its latest gradient came
        self.due = False  # every gradient is there
        self.filled: Any = None  # an event after the last of them
        self.begun = self.in_flight = False
        self.latecomer: Tensor | None = None  # a parameter that got a gradient after the finish
        self.leftovers: Leftovers | None = None

    def name_of(self, parameter: Tensor) -> str:
        return self.names.get(parameter, f"the parameter of shape {tuple(parameter.shape)}")
