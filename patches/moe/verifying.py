"""The `verify` setting: the experts run once more on copies, and so does a loop over them."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..._engine import Record
from ...kernels.activation.options import Activation
from ...ops._fp8 import Recipe
from ...ops.moe.adapters import ExpertAdapters
from ...ops.moe.experts import run_experts
from .._megatron import fp8, verify

_SAMPLED = 4  # experts whose weights' gradients are compared, as all would take much memory


def check(
    record: Record,
    function: Callable[[Tensor], Tensor],
    tokens: Tensor,
    weights: Tensor,
    chosen: Tensor,
    first: Sequence[Tensor],
    second: Sequence[Tensor],
    activation: Activation,
    biases: tuple[Sequence[Tensor], Sequence[Tensor]] | None,
    rows: int | None,
    adapters: Sequence[ExpertAdapters | None],
    recipe: Recipe | None,
) -> None:
    """`function` is the config's own activation. Nothing here involves another rank."""
    if not verify.is_due(record):
        return
    count = len(first)
    sampled = sorted({index * (count - 1) // (_SAMPLED - 1) for index in range(_SAMPLED)})
    places = [*sampled, *(count + index for index in sampled)]
    matrices = [each.detach() for each in (*first, *second)]

    factors = [
        factor.detach()
        for each in adapters
        for factor in (torch.no_grad()(each.stacked)(count, False) if each else ())
    ]

    def with_copies(copies: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor], list[Any]]:
        both = list((dict(enumerate(matrices)) | dict(zip(places, copies, strict=False))).values())
        rest = iter(copies[len(places) :])
        own = [each and ExpertAdapters([next(rest)], [next(rest)], 1.0) for each in adapters]
        return both[:count], both[count:], own

    def ours(tokens: Tensor, weights: Tensor, *copies: Tensor) -> Tensor:
        ids, (first, second, own) = chosen.clone(), with_copies(copies)  # out of inference mode
        return run_experts(
            tokens, weights, ids, first, second, activation, False, biases, rows, own, True, recipe
        )

    def in_a_loop(tokens: Tensor, weights: Tensor, *copies: Tensor) -> Tensor:
        output, wide = torch.zeros_like(tokens, dtype=torch.float32), tokens.float()
        *layers, own = with_copies(copies)

        def linear(half: int, expert: int, x: Tensor) -> Tensor:
            x, adapter = x.to(tokens.dtype), own[half]
            y = (x @ layers[half][expert].t()).float()
            return y + x @ adapter.down[0][expert].t() @ adapter.up[0][expert].t() if adapter else y

        for expert in range(count):
            token, slot = (chosen == expert).nonzero(as_tuple=True)
            inner, scale = linear(0, expert, wide[token]), weights[token, slot, None]
            inner = _activate(inner + biases[0][expert] if biases else inner, function, activation)
            outer = linear(1, expert, inner * scale)
            output.index_add_(0, token, outer + scale * biases[1][expert] if biases else outer)
        return output.to(tokens.dtype)

    tensors = tokens, weights, *(matrices[place] for place in places), *factors
    verify.compare(record, ours, in_a_loop, tensors, at_least=fp8.TOLERANCE if recipe else 0)


def _activate(x: Tensor, function: Callable[[Tensor], Tensor], options: Activation) -> Tensor:
    if not options.gated:
        return function(x)
    gate, linear = x.chunk(2, -1)
    if (limit := options.clamp) is not None:
        gate, linear = gate.clamp(max=limit), linear.clamp(-limit, limit)
    return function(gate) * (linear + options.offset)
