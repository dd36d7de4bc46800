"""Divides the tokens into chunks that fit the budget, and leaves out those that need no work."""

import torch
from torch import Tensor

from ..._engine import settings

_FEWEST_ROWS = 8
_TILE = 128  # the rows of a matrix product's tile


def exceeds_budget(logits: int, dtype: torch.dtype) -> bool:
    return logits * dtype.itemsize > settings.current.head_memory_mib * 2**20


def rows_per_chunk(tokens: int, weight: Tensor, dtype: torch.dtype) -> int:
    """A chunk holds its logits, and a copy of its hidden states unless it is the only one."""
    width, hidden_size = weight.shape
    if not exceeds_budget(tokens * width, dtype):
        return tokens
    budget = settings.current.head_memory_mib * 2**20
    rows = int(budget // ((width + hidden_size) * dtype.itemsize))
    return min(tokens, rows - rows % _TILE or max(rows, _FEWEST_ROWS))


def two_slices(tokens: int, most: int) -> tuple[slice, slice] | None:
    """If two chunks hold every row: the smaller, and then the full one.

    They skip no row. Counting the wanted ones makes the host wait, and gathering them takes a
    dozen launches, which cost a host-bound step more than the small chunk does.
    """
    return (slice(tokens - most), slice(tokens - most, tokens)) if tokens <= 2 * most else None


def even_size(rows: int, most: int) -> int:
    """The size of the fewest equal chunks that hold `rows`, in whole tiles where that fits."""
    size = -(-rows // -(-rows // most))
    return min(size + -size % _TILE, most)


class Queue:
    """Row numbers, with the wanted ones first.

    Only the host can size a matrix product, and only the device knows how many rows are wanted.
    So the count travels at once, and is read after a chunk's work is queued behind it: the host
    waits for the count, but the GPU never waits for the host.
    """

    def __init__(self, wanted: Tensor, done: Tensor | None = None) -> None:
        turns = (~wanted).to(torch.uint8)
        if done is not None:
            turns.index_fill_(0, done, 2)
        self._arrival = None
        self._count: Tensor | int
        if wanted.is_cuda and torch.cuda.is_current_stream_capturing():  # replays differ
            self._count = len(wanted) - (0 if done is None else len(done))
        else:
            self._count = (turns == 0).sum().to("cpu", non_blocking=wanted.is_cuda)
            if wanted.is_cuda:
                self._arrival = torch.cuda.current_stream(wanted.device).record_event()
        self._order, self._taken = turns.argsort(stable=True), 0

    def take(self, size: int) -> Tensor:
        """The next rows, wanted or not. It does not wait."""
        self._taken += size
        return self._order[self._taken - size : self._taken]

    def rest(self, most: int, even: bool) -> list[Tensor]:
        """The wanted rows that are left, in even chunks, or else with the full ones last."""
        if self._arrival is not None:
            self._arrival.synchronize()
        left = int(self._count) - self._taken
        if left <= 0:
            return []
        size = even_size(left, most) if even else most
        sizes = [left % size] * bool(left % size) + [size] * (left // size)
        return [self.take(each) for each in sizes]
