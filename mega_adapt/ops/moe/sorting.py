"""Sorts tokens by expert and puts them back, as the sending side of an all-to-all does.

    sorting = sort_by_expert(chosen, experts)
    rows, row_weights = gather_rows(tokens, sorting), gather_weights(weights, sorting)
    output = combine_rows(what_the_experts_made_of(rows, row_weights), sorting)

There are tokens * k rows, and those past the last expert's are zeros. A caller who knows on the
host how many the experts have can ask for that `count` alone.
"""

from typing import Any

import torch
from torch import Tensor

from ...kernels.moe.options import Sorting
from .._device import kernels_for

_MOST_SLOTS = 2**30  # rows are numbered in 32 bits, and their elements in 64


def sort_by_expert(chosen: Tensor, experts: int) -> Sorting:
    """Stable. `chosen` is [tokens, k], and an id outside range(experts) marks an empty slot."""
    if chosen.dim() != 2 or chosen.dtype not in (torch.int32, torch.int64) or not chosen.size(1):
        raise ValueError(
            f"chosen must be [tokens, k] in int32 or int64; got {list(chosen.shape)} in "
            f"{chosen.dtype}."
        )
    if chosen.numel() > _MOST_SLOTS:
        raise ValueError(f"{chosen.numel()} slots are too many to sort: use a smaller microbatch.")
    return kernels_for("moe", chosen).sort(chosen, experts)


def experts_of_rows(counts: Tensor, rows: Tensor) -> Tensor:
    """As `chosen`, for rows that are sorted already. Any rows past the counts are empty slots."""
    ends = counts.to(rows.device, non_blocking=True).cumsum(0)
    return torch.searchsorted(ends, torch.arange(len(rows), device=rows.device), right=True)[
        :, None
    ]


def gather_rows(tokens: Tensor, sorting: Sorting, count: int | None = None) -> Tensor:
    """[tokens, hidden] to [rows, hidden]."""
    return _Gather.apply(tokens, sorting.slot_of_row[:count], sorting.row_of_slot)


def gather_weights(weights: Tensor, sorting: Sorting, count: int | None = None) -> Tensor:
    """[tokens, k] to [rows, 1]."""
    slot_of_row, row_of_slot = sorting.slot_of_row[:count], sorting.row_of_slot.view(-1, 1)
    return _Gather.apply(weights.reshape(-1, 1), slot_of_row, row_of_slot)


def combine_rows(rows: Tensor, sorting: Sorting) -> Tensor:
    """[rows, hidden] to [tokens, hidden]: each token's rows, summed in fp32 in its slots' order."""
    return _Combine.apply(rows, sorting.slot_of_row[: rows.size(0)], sorting.row_of_slot)


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tokens: Tensor, slot_of_row: Tensor, row_of_slot: Tensor) -> Tensor:
        ctx.save_for_backward(slot_of_row, row_of_slot)
        return kernels_for("moe", tokens).gather(tokens, slot_of_row, row_of_slot)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None]:
        return _Combine.apply(upstream, *ctx.saved_tensors), None, None


class _Combine(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, slot_of_row: Tensor, row_of_slot: Tensor) -> Tensor:
        ctx.save_for_backward(slot_of_row, row_of_slot)
        return kernels_for("moe", rows).combine(rows, row_of_slot)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None]:
        return _Gather.apply(upstream, *ctx.saved_tensors), None, None
