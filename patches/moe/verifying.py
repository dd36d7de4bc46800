"""The `verify` setting: the experts run once more on copies, and so does a loop over them."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ..._engine import Record
from ...kernels.activation.options import Activation
from ...ops.moe.experts import run_experts
from .._megatron import verify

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
) -> None:
    """`function` is the config's own activation. Nothing here involves another rank."""
    if not verify.is_due(record):
        return
    count = len(first)
    sampled = sorted({index * (count - 1) // (_SAMPLED - 1) for index in range(_SAMPLED)})
    places = [*sampled, *(count + index for index in sampled)]
    matrices = [each.detach() for each in (*first, *second)]

    def with_copies(copies: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        both = list((dict(enumerate(matrices)) | dict(zip(places, copies, strict=True))).values())
        return both[:count], both[count:]

    def ours(tokens: Tensor, weights: Tensor, *copies: Tensor) -> Tensor:
        ids = chosen.clone()  # out of inference mode
        return run_experts(
            tokens, weights, ids, *with_copies(copies), activation, False, biases, rows
        )

    def in_a_loop(tokens: Tensor, weights: Tensor, *copies: Tensor) -> Tensor:
        output, wide = torch.zeros_like(tokens, dtype=torch.float32), tokens.float()
        for expert, (up, down) in enumerate(zip(*with_copies(copies), strict=True)):
            token, slot = (chosen == expert).nonzero(as_tuple=True)
            inner, scale = (wide[token].to(up.dtype) @ up.t()).float(), weights[token, slot, None]
            inner = _activate(inner + biases[0][expert] if biases else inner, function, activation)
            outer = ((inner * scale).to(down.dtype) @ down.t()).float()
            output.index_add_(0, token, outer + scale * biases[1][expert] if biases else outer)
        return output.to(tokens.dtype)

    tensors = tokens, weights, *(matrices[place] for place in places)
    verify.compare(record, ours, in_a_loop, tensors)


def _activate(x: Tensor, function: Callable[[Tensor], Tensor], options: Activation) -> Tensor:
    if not options.gated:
        return function(x)
    gate, linear = x.chunk(2, -1)
    if (limit := options.clamp) is not None:
        gate, linear = gate.clamp(max=limit), linear.clamp(-limit, limit)
    return function(gate) * (linear + options.offset)
