"""The way into `main_grad`, the buffer that Megatron's DDP gives each weight for its gradient.

A backward pass adds to what `main_grad_of` gives it, and returns `placeholders` to autograd. DDP's
hook on a weight needs a gradient to fire on, and adds that to `main_grad` unless the weight's
`grad_added_to_main_grad` is set. `fusion` is Megatron's `gradient_accumulation_fusion`.
"""

import weakref
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ...kernels.internals import backward_reaches_every_leaf, has_gradient_hooks, version_of

_ADDED = "grad_added_to_main_grad"
_zeros: dict[tuple[Any, ...], Tensor] = {}


def main_grad_of(weight: Tensor, fusion: bool) -> Tensor | None:
    """During backward. None if a hook or `autograd.grad` needs the gradient itself.

    Under `fusion` they get a placeholder, as from Megatron's layers, whose CUDA graphs rely on it.
    """
    total = getattr(weight, "main_grad", None)
    if total is None or not weight.is_leaf or hasattr(weight, "__fsdp_param__"):
        return None
    fits = total.shape == weight.shape and total.is_cuda == weight.is_cuda
    if not (fits and total.is_contiguous() and total.data_ptr()):
        return None
    if fusion:
        return total
    # Once the mark is set, DDP drops what autograd brings.
    is_seen = has_gradient_hooks(weight) and getattr(weight, _ADDED, None) is not True
    return total if backward_reaches_every_leaf() and not is_seen else None


def placeholders(weights: Sequence[Any], fusion: bool) -> Sequence[Tensor | None]:
    """For weights of one shape. A layer has hundreds of experts, so none may cost a launch."""
    first = weights[0]
    if not hasattr(first, _ADDED):  # there is no hook
        return [None] * len(weights)
    if not fusion and len(weights) == 1:  # a head's, which is too large to keep zeros for
        return [first.new_zeros(()).expand(first.shape)]
    if len(weights) > 1:
        values = _zeros_like(first)
    elif getattr(first, "zero_out_wgrad", False):  # DDP adds these anyway
        values = first.new_zeros(first.shape)
    else:
        values = first.new_empty(first.shape)
    for weight in weights:
        if getattr(weight, _ADDED, True) is not True:
            setattr(weight, _ADDED, fusion or _OnlyZerosArrived(weight, values))
    return [values] if len(weights) == 1 else values.expand(len(weights), *first.shape).unbind()


def refuse_a_second_derivative(fusion: bool, tensor_parallel: bool = False) -> None:
    """For a backward pass under `create_graph`."""
    if fusion:
        raise RuntimeError(
            "With gradient_accumulation_fusion, Megatron's DDP drops the weights' gradients that a "
            "second derivative gives. Turn the fusion off to use create_graph=True."
        )
    if tensor_parallel:
        raise RuntimeError(
            "A second derivative through Megatron's tensor-parallel linear layers would lack the "
            "other ranks' part. Use create_graph=True only at a tensor-parallel size of 1."
        )


def _zeros_like(weight: Tensor) -> Tensor:
    """Autograd takes a view of these as `.grad` without copying it."""
    key = weight.shape, weight.dtype, weight.device
    if key not in _zeros or version_of(_zeros[key]) > 1:
        _zeros[key] = weight.new_empty(weight.shape).zero_()
    return _zeros[key]


class _OnlyZerosArrived:
    """The mark without `fusion`, where a plain True would make DDP drop what other users of the
    weight, such as a penalty on its size, send through autograd.
    """

    __slots__ = "weight", "zeros"

    def __init__(self, weight: Tensor, zeros: Tensor) -> None:
        # A cycle would keep the gradient buffer for a second collection.
        self.weight, self.zeros = weakref.ref(weight), zeros

    def __bool__(self) -> bool:
        gradient = getattr(self.weight(), "grad", None)
        return gradient is not None and gradient.data_ptr() == self.zeros.data_ptr()

    def __reduce__(self) -> tuple[Any, ...]:
        return bool, ()  # a pickled weight loads without us
