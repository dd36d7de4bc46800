"""Arithmetic on gradient buckets. None of it makes the host wait."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ._device import FLOAT_TYPES, kernels_for, lacks_kernels


def unsupported(*gradients: Tensor) -> str | None:
    """Why the kernels cannot take these tensors, if they cannot."""
    for gradient in gradients:
        if gradient.dtype not in FLOAT_TYPES:
            return f"the gradients are {gradient.dtype}"
        if not gradient.is_contiguous():
            return "the gradients are not contiguous"
        if reason := lacks_kernels(gradient):
            return reason
    return None


def scale_and_square(gradient: Tensor, scale: float) -> Tensor:
    """Scales in place, and returns what `norms` needs for the norm before scaling."""
    kernels = kernels_for("buckets", gradient)
    return kernels.scale_and_square(gradient.detach(), None if scale == 1 else float(scale))


def norms(squares: Sequence[Tensor]) -> Tensor:
    return torch.stack(list(squares)).sum(1).sqrt_()


def sum_rows(rows: Tensor, out: Tensor) -> None:
    """Adds a matrix's rows in fp32, and rounds once into `out`."""
    kernels_for("buckets", rows).sum_rows(rows, out)
