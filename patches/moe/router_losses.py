"""The aux losses and the z-loss, by Megatron's own methods, from the kernel's sums.

Each release scales, reduces and logs them in its own way. All of them begin by adding up a
[tokens, experts] matrix, which the kernel has mostly done.
"""

import functools
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from ...kernels.moe.routing_options import Decision
from .._megatron.overrides import overriding


class SummedMatrix(NamedTuple):
    """Stands for a [tokens, experts] matrix whose height and sums are all that is read."""

    parts: Tensor  # [blocks, rows, experts]
    shape: tuple[int, int]
    rows_apart: bool = False

    def reshape(self, positions: int, width: int) -> "SummedMatrix":
        """The sequence-level loss gives each row's experts columns of their own."""
        return SummedMatrix(self.parts, (positions, width), rows_apart=True)

    def sum(self, dim: int | None = None) -> Tensor:
        if dim is None:
            return self.parts.sum()
        return self.parts.sum(0).flatten() if self.rows_apart else self.parts.sum((0, 1))


def attach(
    router: Any,
    decision: Decision,
    shape: Sequence[int],
    padding: Tensor | None,
    more: Mapping[str, Any],
) -> Tensor:
    """Logs the losses, and returns weights whose backward adds their gradients."""
    weights, megatron = decision.weights, sys.modules[type(router).__module__]
    if decision.z is not None:
        with overriding(megatron, z_loss_func=functools.partial(_z_loss, decision.z)):
            weights = router.apply_z_loss(weights, padding_mask=padding)
    if decision.shares is None or decision.favourites is None:
        return weights

    length, rows, experts = shape
    size = length * rows, experts
    sums = SummedMatrix(decision.shares, size), SummedMatrix(decision.favourites, size)
    masked = {"with_padding_mask": padding is not None}
    packed = {name: value for name, value in more.items() if name == "packed_seq_params"}
    unfused = functools.partial(_unfused, megatron.switch_load_balancing_loss_func)
    with overriding(megatron, switch_load_balancing_loss_func=unfused):
        weights = router._apply_aux_loss(weights, *sums, **masked, **packed)
        weights = router._apply_seq_aux_loss(weights, *sums, length, rows, **masked, **packed)
        return router._apply_global_aux_loss(weights, *sums, **masked)


def _z_loss(parts: Tensor, weights: Tensor, coeff: float, padding_mask: Tensor | None) -> Tensor:
    tokens = len(weights) if padding_mask is None else (~padding_mask).sum().clamp(min=1)
    return parts.sum() * (coeff / tokens)


def _unfused(loss: Callable[..., Tensor], **arguments: Any) -> Tensor:
    """Transformer Engine's fused loss would read the whole matrix."""
    return loss(**arguments | {"fused": False})
