"""The optimizer's passes in torch, for CPU tensors. See `in_triton` for what they compute."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .table import Coefficients, Column, Table


def sum_of_squares(table: Table, columns: Sequence[Column]) -> Tensor:
    rows = zip(table.labels, columns[0].slices(table.lengths), strict=True)
    sums = [label * gradient.float().square().sum() for label, gradient in rows]
    return torch.stack(sums).sum(0, keepdim=True)


def adam(table: Table, columns: Sequence[Column], groups: Sequence[Coefficients]) -> None:
    slices = (column.slices(table.lengths) for column in columns)
    for label, gradient, p, m, v, weight in zip(table.labels, *slices, strict=True):
        group = groups[label]
        g = gradient.float().mul_(group.gradient_scale).add(p, alpha=group.l2)
        m.lerp_(g, group.one_minus_beta1)
        v.mul_(group.beta2).addcmul_(g, g, value=group.one_minus_beta2)
        p -= group.decay * p + group.step_size * m / (group.root_correction * v.sqrt() + group.eps)
        if weight is not None:
            weight.copy_(p)
