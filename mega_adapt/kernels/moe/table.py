"""Tells a kernel where each expert's matrix lies, so that the matrices need not be stacked.

A table lists distances from the matrix at the lowest address. It is looked up by those very
distances at every call, so it cannot go stale when a tensor moves, and it keeps no tensor alive.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple, cast

import torch
from torch import Tensor

from ..optimizer.table import upload

UNIT = 64  # elements: the distributed optimizer and torch's allocator align tensors to this
_MOST_TABLES = 4096


class Table(NamedTuple):
    distances: Tensor  # in elements, and -UNIT for None
    multiple: int  # of every distance: from 8 on, a kernel can move 16 bytes at a time
    span: int  # the largest distance


_tables: dict[tuple[object, ...], Table] = {}
_captured: dict[tuple[object, ...], Table] = {}  # a CUDA graph may read these at any time


def located(matrices: Sequence[Tensor | None]) -> tuple[Tensor, Table]:
    """The lowest matrix, and the table."""
    addresses = [0 if each is None else each.data_ptr() for each in matrices]
    origin = min(filter(None, addresses))
    lowest = cast(Tensor, matrices[addresses.index(origin)])
    size = lowest.itemsize
    distances = [(address - origin) // size if address else -UNIT for address in addresses]
    key = lowest.device, *distances
    table = _captured.get(key) or _tables.get(key)
    capturing = lowest.is_cuda and torch.cuda.is_current_stream_capturing()
    if table is None:
        facts = math.gcd(UNIT, *distances), max(distances)
        if capturing:  # a graph would read the host's memory again at each replay
            cells = [lowest.new_full((), each, dtype=torch.int64) for each in distances]
            return lowest, Table(torch.stack(cells), *facts)
        if len(_tables) == _MOST_TABLES:
            _tables.clear()
        table = _tables[key] = Table(upload(distances, torch.int64, lowest.device), *facts)
    if capturing:
        _captured[key] = table
    return lowest, table
