"""Delivers the experts' weight gradients: into `main_grad` if DDP gave one, or else to autograd.

DDP's hook on a parameter needs a gradient to fire on, and adds that to `main_grad` unless
`grad_added_to_main_grad` is set. With hundreds of parameters in a layer, neither may cost a launch.
"""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ...kernels.internals import backward_reaches_every_leaf, has_gradient_hooks, version_of

# Takes a total or None for each expert, and whether to add to the totals or overwrite them.
Compute = Callable[[Sequence[Tensor | None], bool], None]

_zeros: dict[tuple[Any, ...], Tensor] = {}


def deliver(
    parameters: Sequence[Any], needed: Sequence[bool], fusion: bool, compute: Compute
) -> list[Tensor | None]:
    """Returns what autograd gets for each parameter."""
    first, count = parameters[0], len(parameters)
    results: list[Tensor | None] = [None] * count
    by_type: dict[torch.dtype, list[Tensor | None]] = {}
    through_autograd = []
    # Under Megatron's `fusion`, its layers add to main_grad even for torch.autograd.grad.
    direct = fusion or backward_reaches_every_leaf()
    zeros, shape = None, first.shape
    for index, parameter in enumerate(parameters):
        if not needed[index]:
            continue
        total = _main_grad(parameter, shape) if direct else None
        added = getattr(parameter, "grad_added_to_main_grad", None)
        hooked = has_gradient_hooks(parameter)
        if total is None or hooked:
            through_autograd.append(index)
        if total is None or (hooked and added is not True):  # if it is, DDP drops autograd's
            continue
        if total.dtype not in by_type:
            by_type[total.dtype] = [None] * count
        by_type[total.dtype][index] = total
        if added is not None:
            if zeros is None:
                zeros = _zeros_like(first)
                stand_ins = zeros.expand(count, *shape).unbind()
            results[index] = stand_ins[index]
            if added is not True:
                parameter.grad_added_to_main_grad = fusion or _OnlyZerosArrived(parameter, zeros)

    for totals in by_type.values():
        compute(totals, True)
    if through_autograd:
        totals = [None] * count
        fresh = first.new_empty(len(through_autograd), *shape).unbind()
        for index, gradient in zip(through_autograd, fresh, strict=True):
            results[index] = totals[index] = gradient
        compute(totals, False)
    return results


def _main_grad(parameter: Tensor, shape: torch.Size) -> Tensor | None:
    total = getattr(parameter, "main_grad", None)
    if total is None or not parameter.is_leaf or hasattr(parameter, "__fsdp_param__"):
        return None
    fits = total.shape == shape and total.is_contiguous() and total.is_cuda == parameter.is_cuda
    return total if fits and total.data_ptr() else None


def _zeros_like(parameter: Tensor) -> Tensor:
    """Autograd takes a view of these as `.grad` without copying it."""
    key = parameter.shape, parameter.dtype, parameter.device
    if key not in _zeros or version_of(_zeros[key]) > 1:
        _zeros[key] = parameter.new_empty(parameter.shape).zero_()
    return _zeros[key]


class _OnlyZerosArrived:
    """`grad_added_to_main_grad` without Megatron's fusion, where a plain True would make DDP drop
    what other users of the parameter, such as a penalty on its size, send through autograd.
    """

    __slots__ = "parameter", "zeros"

    def __init__(self, parameter: Tensor, zeros: Tensor) -> None:
        # A cycle would keep the gradient buffer for a second collection.
        self.parameter, self.zeros = weakref.ref(parameter), zeros

    def __bool__(self) -> bool:
        gradient = getattr(self.parameter(), "grad", None)
        return gradient is not None and gradient.data_ptr() == self.zeros.data_ptr()

    def __reduce__(self) -> tuple[Any, ...]:
        return bool, ()  # a pickled parameter loads without us
