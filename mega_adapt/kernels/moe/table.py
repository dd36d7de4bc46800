"""Tells a kernel where each expert's matrix lies, so that the matrices need not be stacked.

A table lists distances from the first matrix. It is looked up by those very distances at every
call, so it cannot go stale when a tensor moves, and it keeps no tensor alive.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..optimizer.table import upload

ABSENT = -(2**62)
_MOST_TABLES = 4096


class Table(NamedTuple):
    distances: Tensor  # in elements
    multiple: int  # of every distance: 8 lets a kernel move 16 bytes at a time


_tables: dict[tuple[object, ...], Table] = {}
_captured: dict[tuple[object, ...], Table] = {}  # a CUDA graph may read these at any time


def table_of(matrices: Sequence[Tensor | None], first: Tensor) -> Table:
    origin = first.data_ptr()
    in_bytes = [None if each is None else each.data_ptr() - origin for each in matrices]
    key = first.device, first.itemsize, *in_bytes
    table = _captured.get(key) or _tables.get(key)
    capturing = first.is_cuda and torch.cuda.is_current_stream_capturing()
    if table is None:
        distances = [ABSENT if each is None else each // first.itemsize for each in in_bytes]
        multiple = 1 if any(each % 8 for each in distances) else 8
        if capturing:  # a graph would read the host's memory again at each replay
            cells = [first.new_full((), each, dtype=torch.int64) for each in distances]
            return Table(torch.stack(cells), multiple)
        if len(_tables) == _MOST_TABLES:
            _tables.clear()
        table = _tables[key] = Table(upload(distances, torch.int64, first.device), multiple)
    if capturing:
        _captured[key] = table
    return table
