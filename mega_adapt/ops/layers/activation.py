"""An MLP's activation, gated or not, with the first product's bias."""

from typing import Any

import torch
from torch import Tensor

from ...kernels.internals import bare_apply, version_of
from ...kernels.layers.options import Activation
from . import recompute
from .support import kernels_of, why_unsupported


class ActivationFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, bias: Tensor | None, options: Activation) -> Tensor:
        ctx.save_for_backward(x, bias)
        ctx.options, ctx.ahead = options, None
        ctx.recompute, ctx.recompute_in_backward = _recompute, _recompute_in_backward
        return kernels_of(x).activate(x, bias, options)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        (x, bias), ahead, ctx.ahead = ctx.saved_tensors, ctx.ahead, None
        # A hook, or another reader of the result, makes it a different gradient.
        if ahead is not None and ahead[0] is dy and ahead[1] == version_of(dy):
            dx = ahead[2]
        else:
            dx, _ = kernels_of(x).activate_backward(x, bias, dy, ctx.options, False)
        return dx, dx.sum_to_size(bias.shape) if ctx.needs_input_grad[1] else None, None


_apply = bare_apply(ActivationFunction)


def _recompute(node: Any) -> Tensor:
    x, bias = node.saved_tensors
    return kernels_of(x).activate(x, bias, node.options)


def _recompute_in_backward(node: Any, dy: Tensor) -> Tensor:
    """Runs the node's backward kernel ahead of its turn, for the result that it also writes."""
    x, bias = node.saved_tensors
    dx, y = kernels_of(x).activate_backward(x, bias, dy, node.options, True)
    node.ahead = dy, version_of(dy), dx
    return y


def why_no_activation(x: Tensor, bias: Tensor | None, options: Activation) -> str | None:
    if reason := why_unsupported(x, bias):
        return reason
    if bias is not None and (bias.shape != x.shape[-1:] or bias.dtype != x.dtype):
        return "the bias has another width or type than the product"
    width = x.size(-1)
    return "a row is empty, or has no halves" if not width or width % (1 + options.gated) else None


def activate(x: Tensor, bias: Tensor | None, options: Activation) -> Tensor:
    """Call it only where `why_no_activation` gives no reason."""
    y = _apply(x, bias, options)
    recompute.offer(y)
    return y
