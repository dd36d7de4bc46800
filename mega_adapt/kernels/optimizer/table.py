"""Lists slices of many tensors on the device, so that one launch can reach them all."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

CHUNK = 4096  # the elements that one program takes
TYPES = (torch.float32, torch.bfloat16, torch.float16)
REMAINDER, ABSENT = len(TYPES), len(TYPES) + 1  # the first is int16, as in remainders.py
# A row holds these, and then an address and a type for each column.
FIRST_CHUNK, LENGTH, LABEL, ALIGNED, HEADER = range(5)


class Column(NamedTuple):
    """For each row, a contiguous tensor and the element at which the row's slice of it starts."""

    tensors: Sequence[Tensor | None]
    starts: Sequence[int]

    def slices(self, lengths: Sequence[int]) -> list[Any]:
        return [
            None if tensor is None else tensor.detach().view(-1)[start : start + length]
            for tensor, start, length in zip(self.tensors, self.starts, lengths, strict=True)
        ]


class Coefficients(NamedTuple):
    """What Adam's update needs to know about one parameter group, at one step."""

    gradient_scale: float  # unscales and clips
    l2: float  # Adam's weight decay
    decay: float  # AdamW's, times the rate
    one_minus_beta1: float
    beta2: float
    one_minus_beta2: float
    step_size: float  # the rate over the first bias correction
    root_correction: float  # one over the root of the second
    eps: float


class Table:
    """It holds addresses and no tensors, so it keeps nothing alive that a script has offloaded."""

    def __init__(
        self,
        columns: Sequence[Column],
        lengths: Sequence[int],
        labels: Sequence[int],
        device: torch.device,
    ) -> None:
        self.lengths, self.labels = lengths, labels
        rows, chunks, first_chunk = [], [-(-length // CHUNK) for length in lengths], 0
        for row, (length, label) in enumerate(zip(lengths, labels, strict=True)):
            cells = [_cell(column.tensors[row], column.starts[row]) for column in columns]
            aligned = all(address % 16 == 0 for address, _ in cells)
            rows.append([first_chunk, length, label, aligned, *(x for c in cells for x in c)])
            first_chunk += chunks[row]
        types = ({each.dtype for each in column.tensors if each is not None} for column in columns)
        self.is_fp32 = [each == {torch.float32} for each in types]  # by column
        self.rows = upload(rows, torch.int64, device)
        counts = upload(chunks, torch.int32, device)
        self.row_of_chunk = torch.repeat_interleave(counts, output_size=first_chunk)


def _cell(tensor: Tensor | None, start: int) -> tuple[int, int]:
    if tensor is None:
        return 0, ABSENT
    return tensor.data_ptr() + start * tensor.element_size(), (*TYPES, torch.int16).index(
        tensor.dtype
    )


def upload(values: Sequence[object], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Unlike `torch.tensor(values, device=device)`, this does not wait for the GPU."""
    staged = torch.tensor(values, dtype=dtype, device="cpu", pin_memory=device.type == "cuda")
    return staged.to(device, non_blocking=True)
