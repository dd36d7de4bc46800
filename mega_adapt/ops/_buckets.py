"""Arithmetic on gradient buckets. None of it makes the host wait."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ._device import FLOAT_TYPES, kernels_for


def unsupported(*gradients: Tensor) -> str | None:
    """Why the kernels cannot take these tensors, if they cannot."""
    for gradient in gradients:
        if gradient.dtype not in FLOAT_TYPES:
            return f"the gradients are {gradient.dtype}"
        if not gradient.is_contiguous():
            return "the gradients are not contiguous"
    return None


def scale_and_square(gradient: Tensor, scale: float) -> Tensor:
    """Scales in place, and returns what `norms` needs for the norm before scaling."""
    kernels = kernels_for("bucket", gradient)
    return kernels.scale_and_square(gradient.detach(), None if scale == 1 else float(scale))


def norms(squares: Sequence[Tensor]) -> Tensor:
    return torch.stack(list(squares)).sum(1).sqrt_()


def sum_rows(rows: Tensor, out: Tensor) -> None:
    """Adds a matrix's rows in fp32, and rounds once into `out`."""
    kernels_for("bucket", rows).sum_rows(rows, out)


def add_weight_gradient(inputs: Tensor, output_gradient: Tensor, total: Tensor) -> None:
    """Adds a linear layer's weight gradient to `total` inside the matrix product."""
    if torch.is_grad_enabled():  # rare in backward, and no_grad costs every layer host time
        with torch.no_grad():
            return add_weight_gradient(inputs, output_gradient, total)
    left = output_gradient.flatten(0, -2).t()
    right = inputs.flatten(0, -2).to(left.dtype)  # they differ under autocast
    if not right.numel():  # an expert that got no token
        return
    if total.is_cuda and total.dtype == torch.float32 != left.dtype:
        torch.addmm(total, left, right, out_dtype=torch.float32, out=total)
    else:
        total.addmm_(left.to(total.dtype), right.to(total.dtype))
