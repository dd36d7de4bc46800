"""Tells a kernel where each expert's matrix lies, so that the matrices need not be stacked.

A table lists distances from the matrix at the lowest address. It is looked up by those very
distances at every call, so it cannot go stale when a tensor moves, and it keeps no tensor alive.
"""

import functools
import math
from typing import NamedTuple

import torch
from torch import Tensor

from ..optimizer.table import upload
from .options import Matrices

UNIT = 64  # elements: the distributed optimizer and torch's allocator align tensors to this
_MOST_TABLES = 4096


class Table(NamedTuple):
    distances: Tensor  # in elements, and -UNIT for None
    multiple: int  # of every distance: from 8 on, a kernel can move 16 bytes at a time
    span: int  # the largest distance


_tables: dict[tuple[object, ...], Table] = {}
_captured: dict[tuple[object, ...], Table] = {}  # a CUDA graph may read these at any time


@functools.lru_cache(1024)  # with hundreds of experts, a layer's time is the host's
def _from_the_lowest(addresses: tuple[int, ...]) -> tuple[int, tuple[int | None, ...]]:
    """Its index, and each one's distance from it in bytes."""
    origin = min(filter(None, addresses))
    return addresses.index(origin), tuple(each - origin if each else None for each in addresses)


@functools.lru_cache(64)
def _evenly(count: int, step: int) -> tuple[int | None, ...]:
    return tuple(index * step for index in range(count))


def located(matrices: Matrices) -> tuple[Tensor, Table]:
    """The lowest matrix, and the table."""
    if isinstance(matrices, Tensor):
        index, in_bytes = 0, _evenly(len(matrices), matrices.stride(0) * matrices.itemsize)
    else:
        addresses = [0 if each is None else each.data_ptr() for each in matrices]
        index, in_bytes = _from_the_lowest(tuple(addresses))
    lowest: Tensor = matrices[index]
    size = lowest.itemsize
    key = lowest.device, size, in_bytes
    table = _captured.get(key) or _tables.get(key)
    capturing = lowest.is_cuda and torch.cuda.is_current_stream_capturing()
    if table is None:
        distances = [-UNIT if each is None else each // size for each in in_bytes]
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
