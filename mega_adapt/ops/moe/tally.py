"""Adds a number to a running total, outside autograd, with the least work on the host."""

from collections.abc import Callable

from torch import Tensor, float32, is_grad_enabled
from torch._C import _set_grad_enabled  # cheaper than no_grad() or detach()

from .._device import HAS_TRITON


def adder(slot: Tensor) -> Callable[[Tensor], None]:
    def add_in_torch(value: Tensor) -> None:
        tracking = is_grad_enabled()
        _set_grad_enabled(False)
        try:
            slot.add_(value)
        finally:
            _set_grad_enabled(tracking)

    usual = type(slot) is Tensor and slot.dtype is float32 and not slot.dim()
    if not (usual and slot.is_cuda and HAS_TRITON):
        return add_in_torch
    from ...kernels.moe import tally

    return tally.adder(slot, add_in_torch) if tally.FASTER_THAN_TORCH else add_in_torch
