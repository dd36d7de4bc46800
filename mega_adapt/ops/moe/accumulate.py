"""Adds a number to a running total, outside autograd, with the least work on the host."""

from collections.abc import Callable

from torch import Tensor, float32, is_grad_enabled

from ...kernels.internals import set_grad_enabled, triton_is_known
from .._device import HAS_TRITON


def adder(slot: Tensor) -> Callable[[Tensor], None]:
    def add_in_torch(value: Tensor) -> None:
        tracking = is_grad_enabled()
        set_grad_enabled(False)  # cheaper than no_grad() or detach()
        try:
            slot.add_(value)
        finally:
            set_grad_enabled(tracking)

    usual = type(slot) is Tensor and slot.dtype is float32 and not slot.dim()
    # Through Triton's Python, the kernel is slower than torch's add_.
    if not (usual and slot.is_cuda and HAS_TRITON and triton_is_known()):
        return add_in_torch
    from ...kernels.moe import accumulate

    return accumulate.adder(slot, add_in_torch)
