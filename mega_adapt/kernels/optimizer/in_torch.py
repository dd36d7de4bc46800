"""The optimizer's passes in torch, for CPU tensors. See `in_triton` for what they compute."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from . import remainders
from .table import Coefficients, Column, Table


def sum_of_squares(table: Table, columns: Sequence[Column]) -> Tensor:
    rows = zip(table.labels, columns[0].slices(table.lengths), strict=True)
    sums = [label * gradient.float().square().sum() for label, gradient in rows]
    return torch.stack(sums).sum(0, keepdim=True)


def adam_launches(
    table: Table, columns: Sequence[Column], groups: Sequence[Coefficients], count: int
) -> list[Callable[[], None]]:
    slices = (column.slices(table.lengths) for column in columns)
    rows = list(zip(table.labels, *slices, strict=True))

    def update_rows(first: int) -> None:
        for label, *tensors in rows[first::count]:
            update(groups[label], *tensors)

    return [partial(update_rows, first) for first in range(count)]


def update(
    group: Coefficients,
    gradient: Tensor,
    master: Tensor,
    exp_avg: Tensor,
    exp_avg_sq: Tensor,
    weight: Tensor | None,
) -> None:
    is_split = weight is not None and master.dtype is torch.int16
    p = remainders.joined(weight, master) if is_split else master  # type: ignore[arg-type]
    g = gradient.float().mul_(group.gradient_scale).add(p, alpha=group.l2)
    m = exp_avg.float().lerp_(g, group.one_minus_beta1)
    v = exp_avg_sq.float().mul_(group.beta2).addcmul_(g, g, value=group.one_minus_beta2)
    p -= group.decay * p + group.step_size * m / (group.root_correction * v.sqrt() + group.eps)
    rounded, rest = remainders.split(p) if is_split else (p, p)
    for kept, new in (master, rest), (exp_avg, m), (exp_avg_sq, v), (weight, rounded):
        if kept is not None and kept is not new:
            kept.copy_(new)
