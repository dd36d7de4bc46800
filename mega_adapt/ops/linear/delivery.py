"""Sends the gradients of weights of one shape into their `main_grad`, or else to autograd."""

from collections.abc import Callable, Sequence

from torch import Tensor

from ...kernels.internals import has_gradient_hooks
from .main_grad import main_grad_of, placeholders

# Takes a total or None for each weight, and whether to add to the totals or overwrite them.
Compute = Callable[[Sequence[Tensor | None], bool], None]


def deliver(
    weights: Sequence[Tensor], needed: Sequence[bool], fusion: bool, compute: Compute
) -> list[Tensor | None]:
    """Returns what autograd gets for each weight. A hook sees the true gradient."""
    experts = range(len(weights))
    hooked = {i for i in experts if needed[i] and has_gradient_hooks(weights[i])}
    totals = [
        main_grad_of(weights[i], fusion and i not in hooked) if needed[i] else None for i in experts
    ]
    for dtype in {each.dtype for each in totals if each is not None}:
        compute(
            [each if each is not None and each.dtype == dtype else None for each in totals], True
        )

    results: dict[int, Tensor | None] = {}
    if whole := [i for i in experts if i in hooked or (needed[i] and totals[i] is None)]:
        results.update(zip(whole, weights[0].new_empty(len(whole), *weights[0].shape), strict=True))
        compute(list(map(results.get, experts)), False)
    if added := [i for i in experts if totals[i] is not None and i not in hooked]:
        results.update(zip(added, placeholders([weights[i] for i in added], fusion), strict=True))
    return list(map(results.get, experts))
