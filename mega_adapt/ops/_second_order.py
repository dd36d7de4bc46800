"""For a backward under `create_graph`, whose results are differentiated in their turn.

A kernel's results have no history, and `once_differentiable` says so only if the upstream gradient
has one. So such a backward runs its forward again in torch, and lets autograd do the rest.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor


def differentiable_gradients(
    formula: Callable[..., Tensor],
    inputs: Sequence[Tensor | None],
    needed: Sequence[bool],
    upstream: Tensor,
) -> list[Tensor | None]:
    """The gradient of `formula(*inputs)` at each input that needs one, and None for the others."""
    # Autograd stops at these views, so it runs no hook of an input's, and counts no path twice.
    views = [None if each is None else each.view_as(each) for each in inputs]
    wanted = [each for each, need in zip(views, needed, strict=True) if need and each is not None]
    with torch.autocast(upstream.device.type, enabled=False):
        output = formula(*views)
    found = iter(torch.autograd.grad(output, wanted, upstream.to(output.dtype), create_graph=True))
    return [next(found) if need else None for need in needed]
