"""AdamW on the host's cores, for state that lies in its memory.

Gradients come down in batches through a small ring of pinned buffers, ahead of the cores. The new
masters go up behind them, and are rounded on the GPU. The kernel that streams the rest of the state
runs in a slice for each batch: under CUDA_DEVICE_MAX_CONNECTIONS=1, the copies would wait for all
of a longer one.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...kernels.internals import fused_adamw
from . import host
from .passes import Coefficients, coefficients

BATCH = 2**24  # elements
_RING = 3


class Row(NamedTuple):
    """Flat tensors of one length. The gradient and the weight are on the GPU."""

    gradient: Tensor
    master: Tensor
    exp_avg: Tensor
    exp_avg_sq: Tensor
    weight: Tensor


class Settings(NamedTuple):
    """Of a parameter group."""

    step: float  # counts from 1
    lr: float
    betas: tuple[float, float]
    eps: float
    weight_decay: float

    def coefficients(self, gradient_scale: float) -> Coefficients:
        return coefficients(**self._asdict(), decoupled=True, gradient_scale=gradient_scale)


class HostAdam:
    def __init__(self) -> None:
        self._ring: Any = None
        # Their small kernels must get past ours, which fills the GPU while it waits for the link.
        self._down, self._up = torch.cuda.Stream(priority=-1), torch.cuda.Stream(priority=-1)

    def run(
        self,
        groups: Sequence[tuple[Settings, list[Row]]],
        scale: float,
        threads: int,
        *beside: Callable[[int], list[Callable[[], None]]],
    ) -> None:
        """Each of `beside` gives a kernel's launches, in at most so many slices."""
        for stream in self._down, self._up:
            stream.wait_stream(torch.cuda.current_stream())
        batches = [(settings, batch) for settings, rows in groups for batch in _batches(rows)]
        longest = max((sum(len(row.master) for row in rows) for _, rows in batches), default=0)
        if longest and (self._ring is None or self._ring.size(1) < longest):
            self._ring = host.pinned_zeros(torch.empty(_RING, longest, device="meta").float())
        coming = (self._fetch(rows, i % _RING, scale) for i, (_, rows) in enumerate(batches))
        ahead = list(itertools.islice(coming, _RING))
        slices = itertools.zip_longest(*(each(len(batches) or 1) for each in beside))
        _launch(slices)
        with host.using_threads(threads):
            for settings, rows in batches:
                gradients, arrival = ahead.pop(0)
                arrival.synchronize()
                _, masters, exp_avgs, exp_avg_sqs, _ = map(list, zip(*rows, strict=True))
                fused_adamw(masters, gradients, exp_avgs, exp_avg_sqs, *settings)
                ahead += itertools.islice(coming, 1)
                with torch.cuda.stream(self._up):
                    for row in rows:
                        row.weight.copy_(row.master.to(row.weight.device, non_blocking=True))
                _launch(slices)
        torch.cuda.current_stream().wait_stream(self._up)

    def _fetch(self, rows: list[Row], slot: int, scale: float) -> tuple[list[Tensor], Any]:
        sizes = [len(row.gradient) for row in rows]
        staged = list(self._ring[slot, : sum(sizes)].split(sizes))
        with torch.cuda.stream(self._down):
            for row, target in zip(rows, staged, strict=True):
                gradient = row.gradient.float()
                target.copy_(gradient if scale == 1 else gradient.mul_(scale), non_blocking=True)
        return staged, self._down.record_event()


def _launch(slices: Iterator[tuple[Any, ...]]) -> None:
    for launch in filter(None, next(slices, ())):
        launch()


def _batches(rows: Sequence[Row]) -> Iterator[list[Row]]:
    batch, size = list[Row](), 0
    for whole in rows:
        for piece in map(Row._make, zip(*(each.split(BATCH) for each in whole), strict=True)):
            if size + len(piece.master) > BATCH:
                yield batch
                batch, size = [], 0
            batch.append(piece)
            size += len(piece.master)
    if batch:
        yield batch
