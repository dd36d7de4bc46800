"""An MLP's activation on its own, gated or not, with the first GEMM's bias."""

from typing import Any

import torch
from torch import Tensor

from ..kernels.activation.options import Activation
from ..kernels.internals import bare_apply
from ._device import kernels_of, why_unsupported


class ActivationFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, bias: Tensor | None, options: Activation) -> Tensor:
        ctx.save_for_backward(x, bias)
        ctx.options = options
        return kernels_of("activation", x).activate(x, bias, options)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        x, bias = ctx.saved_tensors
        dx, _ = kernels_of("activation", x).activate_backward(x, bias, dy, ctx.options, False)
        return dx, dx.sum_to_size(bias.shape) if ctx.needs_input_grad[1] else None, None


activate = bare_apply(ActivationFunction)  # only where `why_no_activation` gives no reason


def why_no_activation(x: Tensor, bias: Tensor | None, options: Activation) -> str | None:
    if reason := why_unsupported(x, bias):
        return reason
    if bias is not None and (bias.shape != x.shape[-1:] or bias.dtype != x.dtype):
        return "the bias has another width or type than the GEMM"
    width = x.size(-1)
    return "a row is empty, or has no halves" if not width or width % (1 + options.gated) else None
