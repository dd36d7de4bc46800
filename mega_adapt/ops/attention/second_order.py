"""Gives a fused kernel a second derivative, which none of them has.

The kernel's inputs pass through a node that, in a plain backward, hands their gradients on. Under
`create_graph` it hands on the formula's instead, which have a history.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ...kernels.internals import bare_apply, graph_is_retained, in_torch_func
from .._second_order import differentiable_gradients
from . import unfused
from .masks import Mask

Kernel = Callable[..., Tensor]  # takes the query, key, value, bias and sinks
_ROUNDING = 0.05  # of a gradient's norm: above what 16 bits cause, and below another dropout's


@dataclass(slots=True)
class _Call:
    kernel: Kernel
    mask: Mask
    scale: float
    dropout: float
    random_state: Tensor | None = None


def twice_differentiable(
    kernel: Kernel, inputs: tuple[Any, ...], mask: Mask, scale: float, dropout: float
) -> Tensor:
    if torch.compiler.is_compiling() or not torch.is_grad_enabled() or in_torch_func():
        return kernel(*inputs)
    call, query = _Call(kernel, mask, scale, dropout), inputs[0]
    if dropout and not (query.is_cuda and torch.cuda.is_current_stream_capturing()):
        call.random_state = _generator_of(query).get_state()
    nodes: list[Any] = []
    output = kernel(*_apply(call, nodes, *inputs))
    if output.grad_fn is not None:
        (node,) = nodes

        def keep_upstream(gradients: tuple[Tensor | None, ...]) -> None:
            node.upstream = gradients[0] if torch.is_grad_enabled() else None

        output.grad_fn.register_prehook(keep_upstream)
    return output


class _Inputs(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: _Call, nodes: list[Any], *inputs: Any) -> Any:
        nodes.append(ctx)
        ctx.call, ctx.upstream = call, None
        ctx.save_for_backward(*inputs)
        ctx.set_materialize_grads(False)
        passing = tuple(None if each is None else each.detach() for each in inputs)
        pairs = zip(passing, ctx.needs_input_grad[2:], strict=True)
        ctx.mark_non_differentiable(*(t for t, needed in pairs if t is not None and not needed))
        return passing

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> Any:
        call, upstream, ctx.upstream = ctx.call, ctx.upstream, None
        if not graph_is_retained():
            ctx.call = None  # or whoever keeps the loss would keep the mask
        if upstream is None:
            return None, None, *gradients
        found = _by_the_formula(call, ctx.saved_tensors, ctx.needs_input_grad[2:], upstream)
        _require_the_same(found[2], gradients[2])
        return None, None, *found


_apply = bare_apply(_Inputs)


def _by_the_formula(
    call: _Call, inputs: tuple[Any, ...], needed: tuple[bool, ...], upstream: Tensor
) -> list[Tensor | None]:
    kept = _kept_by_dropout(call, inputs) if call.dropout else None
    wide = torch.promote_types(upstream.dtype, torch.float32)

    def formula(query: Tensor, key: Tensor, value: Tensor, bias: Any, sinks: Any) -> Tensor:
        scores = unfused.scores_of(query.to(wide), key.to(wide), call.scale, bias)
        weights = unfused.probabilities(scores, call.mask, sinks)
        if kept is not None:
            weights = weights * kept / (1 - call.dropout or 1)
        return unfused.weighted_sum(weights, value.to(wide))

    return differentiable_gradients(formula, inputs, needed, upstream)


def _kept_by_dropout(call: _Call, inputs: tuple[Any, ...]) -> Tensor:
    """No kernel tells. But with equal scores and one-hot values, its output is its weights."""
    if call.random_state is None:
        raise RuntimeError("In a CUDA graph, create_graph=True needs attention_dropout=0.")
    value, generator = inputs[2], _generator_of(inputs[2])
    keys, size = len(value), value.size(3)
    # Which inputs need a gradient can decide which kernel torch picks.
    blank = [t if t is None else torch.zeros_like(t, requires_grad=t.requires_grad) for t in inputs]
    column = torch.arange(keys, device=value.device)[:, None, None, None]
    column = column - torch.arange(size, device=value.device)
    now, pieces = generator.get_state(), []
    try:
        for first in range(0, keys, size):
            blank[2].detach().copy_(column == first)
            generator.set_state(call.random_state)
            pieces.append(call.kernel(*blank) != 0)
    finally:
        generator.set_state(now)
    return torch.cat(pieces, 3)[..., :keys].permute(1, 2, 0, 3)


def _generator_of(tensor: Tensor) -> torch.Generator:
    if tensor.is_cuda:
        return torch.cuda.default_generators[tensor.get_device()]
    return torch.default_generator


@torch.no_grad()
def _require_the_same(formulas: Tensor | None, kernels: Tensor | None) -> None:
    """The values' gradients are equal if both sides had the same probabilities."""
    if formulas is None or kernels is None:
        return
    underflow = torch.finfo(kernels.dtype).smallest_normal * kernels.numel() ** 0.5
    if (formulas.float() - kernels).norm() > _ROUNDING * formulas.float().norm() + underflow:
        raise RuntimeError(
            "For create_graph=True, mega_adapt ran attention's forward again and got another "
            "result. Change neither the mask nor torch's attention backend before backward, or "
            "set MEGA_ADAPT_DISABLE=attention."
        )
