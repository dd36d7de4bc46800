"""Divides the tokens into chunks that fit the budget, and leaves out those that need no work."""

from collections.abc import Iterator

import torch
from torch import Tensor

from ..._engine import settings

ALL = slice(None)
_FEWEST_ROWS = 8
_TILE = 128  # the rows of a GEMM's tile


def exceeds_budget(logits: int, dtype: torch.dtype) -> bool:
    return logits * dtype.itemsize > settings.current.head_memory_mib * 2**20


def rows_per_chunk(tokens: int, weight: Tensor, dtype: torch.dtype) -> int:
    """A chunk holds its logits, and a copy of its hidden states unless it is the only one."""
    width, hidden_size = weight.shape
    at_once = 2 if torch.compiler.is_compiling() else 1  # it lets nothing saved be overwritten
    if not exceeds_budget(at_once * tokens * width, dtype):
        return tokens
    budget = settings.current.head_memory_mib * 2**20 / at_once
    rows = int(budget // ((width + hidden_size) * dtype.itemsize))
    return min(tokens, rows - rows % _TILE or max(rows, _FEWEST_ROWS))


def fewer_rows(rows: int, less: int) -> int:
    """In whole tiles, where that leaves any."""
    if not less:
        return rows
    left = max(rows - less, min(rows, _FEWEST_ROWS))
    return left - left % _TILE or left


def slices(tokens: int, most: int) -> list[slice]:
    """If one or two chunks hold every row: those, with the full one last.

    They skip no row. Counting the wanted ones makes the host wait, and gathering them takes a
    dozen launches, which cost a host-bound step more than the small chunk does.
    """
    if tokens <= most:
        return [ALL]
    return [slice(tokens - most), slice(tokens - most, tokens)] if tokens <= 2 * most else []


def even_size(rows: int, most: int) -> int:
    """The size of the fewest equal chunks that hold `rows`, in whole tiles where that fits."""
    size = -(-rows // -(-rows // most))
    return min(size + -size % _TILE, most)


def wanted_first(
    wanted: Tensor, first: int | Tensor, most: int, even: bool = True
) -> Iterator[Tensor]:
    """Chunks of row numbers: `first` rows, wanted or not, and then the wanted ones that are left.

    Only the host can size a GEMM, and only the device knows how many rows are wanted.
    So the count travels at once, and is read after the first chunk's work is queued behind it: the
    host waits for the count, but the GPU never waits for the host. Unless they are to be `even`,
    the last chunks are full.
    """
    turns, taken = (~wanted).to(torch.uint8), first if isinstance(first, int) else 0
    if isinstance(first, Tensor):
        turns.index_fill_(0, first, 2)
    count: Tensor | int
    if capturing := wanted.is_cuda and torch.cuda.is_current_stream_capturing():  # replays differ
        count = len(wanted) - (0 if isinstance(first, int) else len(first))
    else:
        count = (turns == 0).sum().to("cpu", non_blocking=wanted.is_cuda)
    if waits := wanted.is_cuda and not capturing:
        arrival = torch.cuda.current_stream(wanted.device).record_event()
    order = turns.argsort(stable=True)
    yield order[:first] if isinstance(first, int) else first
    if waits:
        arrival.synchronize()
    if (left := int(count) - taken) > 0:
        size = even_size(left, most) if even else most
        sizes = [left % size] * bool(left % size) + [size] * (left // size)
        yield from order[taken : taken + left].split(sizes)
