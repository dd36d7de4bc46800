"""A linear layer's weight gradient, summed in fp32 inside the GEMM."""

import functools
import logging

import torch
from torch import Tensor

# Early builds of torch 2.8, which some containers hold, lack it.
_HAS_OUT_DTYPE = "dtype_out" in torch.ops.aten.addmm.overloads()


def weight_gradient(inputs: Tensor, output_gradient: Tensor) -> Tensor:
    """In fp32, from matrices of one type."""
    if inputs.dtype == torch.float32:
        return output_gradient.t() @ inputs
    if inputs.is_cuda and _HAS_OUT_DTYPE:
        return torch.mm(output_gradient.t(), inputs, out_dtype=torch.float32)
    total = inputs.new_zeros(output_gradient.size(1), inputs.size(1), dtype=torch.float32)
    add_weight_gradient(inputs, output_gradient, total)
    return total


def add_weight_gradient(inputs: Tensor, output_gradient: Tensor, total: Tensor) -> None:
    if torch.is_grad_enabled():  # rare in backward, and no_grad costs every layer host time
        with torch.no_grad():
            return add_weight_gradient(inputs, output_gradient, total)
    left = output_gradient.flatten(0, -2).t()
    right = inputs.flatten(0, -2).to(left.dtype)  # they differ under autocast
    if not right.numel():  # an expert that got no token
        return
    if not (total.is_cuda and total.dtype == torch.float32 != left.dtype):
        total.addmm_(left.to(total.dtype), right.to(total.dtype))
    elif _HAS_OUT_DTYPE:
        torch.addmm(total, left, right, out_dtype=torch.float32, out=total)
    else:
        _tell_of_rounding()
        total.add_(left @ right)


@functools.cache
def _tell_of_rounding() -> None:
    logging.getLogger("mega_adapt").warning(
        "mega_adapt: torch %s has no out_dtype in addmm, so each weight gradient is rounded to "
        "16 bits and then added, as without gradient_accumulation_fusion.",
        torch.__version__,
    )
