"""What the fp8 kernels and their torch twins are given, and what they give back."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..activation.options import Activation
from ..moe.options import Sorting
from ..norm.options import Norm

BLOCK = 128  # of values that share a scale. Casts are padded with zeros to whole blocks.


class Scaling(NamedTuple):
    """A value is multiplied by the type's largest over its block's, or else over its tensor's."""

    dtype: torch.dtype
    by_block: bool
    power_of_two: bool  # the scale is rounded down to one


class Source(NamedTuple):
    """A matrix to cast. With a norm or an activation, only the cast of its result is written."""

    x: Tensor
    norm: Norm | None = None
    activation: Activation | None = None
    gain: Tensor | None = None  # the norm's
    bias: Tensor | None = None  # after the norm, or before the activation
    upstream: Tensor | None = None  # the activation's: with it, the matrix is the gradient of x
    # Each expert's rows then begin a block, and are a tensor of their own.
    sorting: Sorting | None = None
    gathers: bool = False  # x holds the tokens, and not yet the sorted rows

    @property
    def width(self) -> int:
        is_halved = self.activation and self.activation.gated and self.upstream is None
        return self.x.size(1) // (2 if is_halved else 1)


class Operand(NamedTuple):
    """The tensor cores sum along the rows of both operands, so a matrix is cast both ways.

    A weight's block is a square, and its scales are [rows / BLOCK, columns / BLOCK], with the
    second rounded up to a multiple of 4. Any other block is a part of one row, and the scales are
    [columns / BLOCK, rows]. Each scale undoes the cast's. A tensor's own stands in every place.
    """

    values: Tensor
    scales: Tensor
    is_weight: bool = False


class Casts(NamedTuple):
    rowwise: Operand | None
    columnwise: Operand | None  # of the transposed matrix
    # What the first pass found. It saves a later cast of the same source that pass, or of
    # unchanged weights the second.
    measures: Any = None


def blocks(length: int) -> int:
    """An empty matrix has one too, so that every GEMM has something to sum."""
    return max(-(-length // BLOCK), 1)


def bands_of(source: Source) -> int:
    """The blocks that its rows may need."""
    if (sorting := source.sorting) is None:
        return blocks(len(source.x))
    rows = len(sorting.slot_of_row)
    return min(rows // BLOCK + len(sorting.counts), rows)


def empty_casts(
    like: Tensor, bands: int, width: int, dtype: torch.dtype, ways: tuple[bool, bool], weight: bool
) -> Casts:
    def operand(rows: int, columns: int, length: int) -> Operand:
        values = like.new_empty(rows * BLOCK, columns * BLOCK, dtype=dtype)
        if weight:
            return Operand(
                values, like.new_zeros(rows, columns + -columns % 4, dtype=torch.float32), True
            )
        return Operand(values, like.new_empty(columns, length, dtype=torch.float32))

    return Casts(
        operand(bands, blocks(width), bands * BLOCK) if ways[0] else None,
        operand(blocks(width), bands, width) if ways[1] else None,
    )
