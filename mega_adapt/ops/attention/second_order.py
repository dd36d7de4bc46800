"""Gives a fused kernel a second derivative, which none of them has.

A plain step pays for one hook, on the kernel's last node. Under `create_graph` that hook works out
the formula's gradients, which have a history, and has them handed on in place of the kernel's.
"""

from collections import defaultdict
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from ...kernels.internals import (
    graph_is_retained,
    in_torch_func,
    running_node,
    saved_tensors_are_hooked,
)
from .._second_order import differentiable_gradients
from . import unfused
from .masks import Mask

Kernel = Callable[..., Tensor]  # takes the query, key, value, bias and sinks
Edge = tuple[Any, int]  # a node, and which of its results
_ROUNDING = 0.05  # of a gradient's norm: above what 16 bits cause, and below another dropout's


@dataclass(slots=True)
class _Call:
    kernel: Kernel
    mask: Mask
    scale: float
    dropout: float
    random_state: Tensor | None
    inputs: Any  # or the result of a `_Saved` that has them


def twice_differentiable(
    kernel: Kernel, inputs: tuple[Any, ...], mask: Mask, scale: float, dropout: float
) -> Tensor:
    if torch.compiler.is_compiling() or not torch.is_grad_enabled() or in_torch_func():
        return kernel(*inputs)
    state, query = None, inputs[0]
    if dropout and not (query.is_cuda and torch.cuda.is_current_stream_capturing()):
        state = _generator_of(query).get_state()
    # Held as they are, they would defeat offloading and torch's checkpoints.
    held = _Saved.apply(*inputs) if saved_tensors_are_hooked() else inputs
    output = kernel(*inputs)
    if (node := output.grad_fn) is not None:
        node.register_prehook(_BeforeBackward(_Call(kernel, mask, scale, dropout, state, held)))
    return output


class _Saved(torch.autograd.Function):
    """Its result only keeps it alive, so it has no backward."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        ctx.save_for_backward(*inputs)
        return torch.empty(0, device="cpu")


class _BeforeBackward:
    __slots__ = "call", "swaps"

    def __init__(self, call: _Call) -> None:
        self.call: _Call | None = call
        self.swaps: list[Any] = []

    def __call__(self, gradients: tuple[Tensor | None, ...]) -> None:
        call, upstream = self.call, gradients[0]
        while self.swaps:  # those of an earlier backward
            self.swaps.pop().remove()
        if not graph_is_retained():
            self.call = None  # or whoever keeps the loss would keep the inputs and the mask
        if not torch.is_grad_enabled() or call is None or upstream is None:
            return
        inputs = (
            call.inputs if isinstance(call.inputs, tuple) else call.inputs.grad_fn.saved_tensors
        )
        edges = [
            get_gradient_edge(each)[:2] if each is not None and each.requires_grad else None
            for each in inputs
        ]
        found = _by_the_formula(call, inputs, tuple(map(bool, edges)), upstream)
        waiting: dict[Edge, Any] = defaultdict(int)
        for edge, gradient in zip(edges, found, strict=True):
            if edge is not None:
                waiting[edge] += gradient
        readers = _readers_of(waiting, running_node())
        reads = [edge for node in readers for edge in node.next_functions]
        alone = edges.count(edges[2]) == reads.count(edges[2]) == 1
        swap = partial(_swap, set(waiting), waiting, edges[2] if alone else None)
        self.swaps = [node.register_hook(partial(swap, node.next_functions)) for node in readers]


def _readers_of(inputs: Collection[Edge], last: Any) -> list[Any]:
    """Those of the kernel's nodes that hand a gradient to one of its inputs."""
    nodes = [last]
    for node in nodes:
        for edge in node.next_functions:
            if edge not in inputs and edge[0] is not None and edge[0] not in nodes:
                nodes.append(edge[0])
    return [node for node in nodes if any(edge in inputs for edge in node.next_functions)]


def _swap(
    inputs: Collection[Edge],
    waiting: dict[Edge, Tensor],
    of_value: Edge | None,
    edges: tuple[Edge, ...],
    kernels: tuple[Tensor | None, ...],
    _: Any,
) -> tuple[Tensor | None, ...]:
    """Of an input's readers, the first to run hands on its whole gradient."""
    gradients = list(kernels)
    for index, edge in enumerate(edges):
        if edge in inputs and (own := kernels[index]) is not None:
            if edge == of_value:
                _require_the_same(waiting[edge], own)
            gradients[index] = waiting.pop(edge, None)
    return tuple(gradients)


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
    blank: list[Any] = [
        t if t is None else torch.zeros_like(t, requires_grad=t.requires_grad) for t in inputs
    ]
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
def _require_the_same(formulas: Tensor, kernels: Tensor) -> None:
    """The values' gradients are equal if both sides had the same probabilities."""
    underflow = torch.finfo(kernels.dtype).smallest_normal * kernels.numel() ** 0.5
    if (formulas.float() - kernels).norm() > _ROUNDING * formulas.float().norm() + underflow:
        raise RuntimeError(
            "For create_graph=True, mega_adapt ran attention's forward again and got another "
            "result. Change neither the mask nor torch's attention backend before backward, or "
            "set MEGA_ADAPT_DISABLE=attention."
        )
