"""slot += value, for one fp32 number. All its time is the host's, so the launch is kept bare."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor, float32

from ..internals import current_device, current_stream, entry_point


@triton.jit(do_not_specialize_on_alignment=["slot", "value"])
def _add_kernel(slot: tl.tensor, value: tl.tensor) -> None:
    tl.store(slot, tl.load(slot) + tl.load(value))


@functools.cache
def _only_variant(device: int) -> tuple[Callable[..., None], tuple[Any, ...]]:
    with torch.cuda.device(device):
        return entry_point(_add_kernel.warmup(float32, float32, grid=(1,), num_warps=1))


def adder(slot: Tensor, otherwise: Callable[[Tensor], None]) -> Callable[[Tensor], None]:
    """A value that is not one fp32 number on the slot's device goes to `otherwise`."""
    device, address = slot.get_device(), slot.data_ptr
    launch, fixed = _only_variant(device)

    def add(value: Tensor) -> None:
        usual = type(value) is Tensor and value.dtype is float32 and not value.ndim
        if not (usual and value.get_device() == device == current_device()):
            return otherwise(value)
        launch(1, 1, 1, current_stream(device), *fixed, address(), value.data_ptr())

    return add
