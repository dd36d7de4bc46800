"""RMSNorm and LayerNorm. Their backward also adds the gradient that comes down the residual."""

import weakref
from typing import Any

import torch
from torch import Tensor

from ...kernels.internals import bare_apply
from ...kernels.layers.options import WIDEST_NORM, Norm
from . import recompute
from .support import kernels_of, why_unsupported

# By the id of its input, each norm's node that no residual connection has met yet.
_awaiting_residual: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


class NormFunction(torch.autograd.Function):
    """Its second result is its input, as a way for the residual's gradient to reach it."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, options: Norm
    ) -> tuple[Tensor, Tensor]:
        passing = x.detach()
        ctx.save_for_backward(passing, weight, bias)
        ctx.set_materialize_grads(False)
        ctx.options, ctx.recompute = options, _recompute
        return kernels_of(x).norm(x, weight, bias, options), passing

    @staticmethod
    def backward(ctx: Any, dy: Tensor | None, residual_gradient: Tensor | None) -> Any:
        if dy is None:
            return residual_gradient, None, None, None
        ctx.input = None
        x, weight, bias = ctx.saved_tensors
        gradients = kernels_of(x).norm_backward(x, weight, bias, dy, residual_gradient, ctx.options)
        return *gradients, None


_apply = bare_apply(NormFunction)


def _recompute(node: Any) -> Tensor:
    x, weight, bias = node.saved_tensors
    return kernels_of(x).norm(x, weight, bias, node.options)


def why_no_norm(x: Tensor, weight: Tensor, bias: Tensor | None) -> str | None:
    if reason := why_unsupported(x, weight, bias):
        return reason
    shape = weight.shape
    if len(shape) != 1 or x.shape[-1:] != shape or (bias is not None and bias.shape != shape):
        return "the weight's shape is not the input's last dimension"
    return None if 0 < shape[0] <= WIDEST_NORM else f"a row is empty or wider than {WIDEST_NORM}"


def norm(x: Tensor, weight: Tensor, bias: Tensor | None, options: Norm) -> Tensor:
    """In x's type. Call it only where `why_no_norm` gives no reason."""
    y, _ = _apply(x, weight, bias, options)
    if recompute.offer(y) and x.requires_grad:
        node = _awaiting_residual[id(x)] = y.grad_fn
        node.input = weakref.ref(x)
    return y


def through_its_norm(residual: Tensor, branch: Tensor | None = None) -> Tensor:
    """The same values. If a norm has read them, their gradient is added in its backward kernel.

    Give the `branch` that they are added to, unless that is known to come from the norm.
    """
    node = _awaiting_residual.pop(id(residual), None)
    if node is None or node.input is None or node.input() is not residual:
        return residual
    # Another norm, such as a probe's, must stay out of this sum's backward: that would free it.
    if branch is not None and not _leads_to(branch.grad_fn, node, residual.grad_fn):
        return residual
    passing = node.saved_tensors[0]
    return passing if passing.data_ptr() == residual.data_ptr() else residual


def _leads_to(step: Any, node: Any, too_far: Any) -> bool:
    """Along each operation's first input, which is where the tokens go."""
    while step is not node:
        if step is None or step is too_far or not (inputs := step.next_functions):
            return False
        step = inputs[0][0]
    return True
