"""RMSNorm and LayerNorm. Their backward also adds the gradient that comes down the residual."""

from typing import Any

import torch
from torch import Tensor

from ..kernels.internals import bare_apply
from ..kernels.norm.options import WIDEST_NORM, Norm
from ._device import kernels_of, why_unsupported


class NormFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, options: Norm, is_read: bool
    ) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(x, weight, bias)
        ctx.set_materialize_grads(False)
        ctx.options = options
        y = kernels_of("norm", x).norm(x, weight, bias, options) if is_read else x.detach()
        return y, x.detach()

    @staticmethod
    def backward(ctx: Any, dy: Tensor | None, residual_gradient: Tensor | None) -> Any:
        if dy is None:
            return residual_gradient, None, None, None, None
        backward = kernels_of("norm", dy).norm_backward
        return *backward(*ctx.saved_tensors, dy, residual_gradient, ctx.options), None, None


_apply = bare_apply(NormFunction)


def why_no_norm(x: Tensor, weight: Tensor, bias: Tensor | None) -> str | None:
    if reason := why_unsupported(x, weight, bias):
        return reason
    shape = weight.shape
    if len(shape) != 1 or x.shape[-1:] != shape or (bias is not None and bias.shape != shape):
        return "the weight's shape is not the input's last dimension"
    return None if 0 < shape[0] <= WIDEST_NORM else f"a row is empty or wider than {WIDEST_NORM}"


def norm_and_residual(
    x: Tensor, weight: Tensor, bias: Tensor | None, options: Norm, is_read: bool = True
) -> tuple[Tensor, Tensor]:
    """The second is x again. Its gradient is added in the norm's kernel, which saves a pass.

    Unless it `is_read`, the first only takes a gradient, for a caller that makes the values itself.
    Call it only where `why_no_norm` gives no reason.
    """
    y, residual = _apply(x, weight, bias, options, is_read)
    return y, residual if x.requires_grad else x


def norm(x: Tensor, weight: Tensor, bias: Tensor | None, options: Norm) -> Tensor:
    return _apply(x, weight, bias, options, True)[0]
