"""Checks the experts' matrices, which the kernels reach by their addresses alone."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ...kernels.activation.options import Activation


def alike(matrices: Sequence[Tensor], shape: tuple[int, int], tokens: Tensor) -> Sequence[Tensor]:
    """The kernels reach all the matrices by address, and take the first one's word for the rest."""
    kinds = {(each.shape, each.dtype, each.device, each.stride()) for each in matrices}
    for found in kinds:
        if found[:3] != (shape, tokens.dtype, tokens.device):
            raise ValueError(
                f"These tokens need experts' matrices of {list(shape)} in {tokens.dtype} on "
                f"{tokens.device}; one is {list(found[0])} in {found[1]} on {found[2]}."
            )
    if not all(map(Tensor.data_ptr, matrices)):
        raise ValueError("An expert's matrix has no memory. If it was offloaded, load it first.")
    return matrices if len(kinds) == 1 else [each.contiguous() for each in matrices]


def halves(both: Sequence[Any]) -> tuple[Sequence[Any], Sequence[Any]]:
    return both[: len(both) // 2], both[len(both) // 2 :]


def checked_halves(
    both: Sequence[Tensor], tokens: Tensor, activation: Activation
) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
    (first, second), hidden, width = halves(both), tokens.size(1), both[-1].size(-1)
    first = alike(first, ((1 + activation.gated) * width, hidden), tokens)
    return first, alike(second, (hidden, width), tokens)
