"""slot += value, for one fp32 number. All its time is the host's, so the launch is kept bare."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor, float32

# Only a direct call of the compiled launcher beats torch's add_, and its arguments are private.
FASTER_THAN_TORCH = triton.__version__.startswith("3.6.") and torch.version.hip is None


@triton.jit(do_not_specialize_on_alignment=["slot", "value"])
def _add_kernel(slot: tl.tensor, value: tl.tensor) -> None:
    tl.store(slot, tl.load(slot) + tl.load(value))


@functools.cache
def _compiled(device: int) -> tuple[Any, int, Any]:
    with torch.cuda.device(device):
        kernel = _add_kernel.warmup(float32, float32, grid=(1,), num_warps=1)
        return kernel.run.launch, kernel.function, kernel.packed_metadata


def adder(slot: Tensor, otherwise: Callable[[Tensor], None]) -> Callable[[Tensor], None]:
    """A value that is not one fp32 number on the slot's device goes to `otherwise`."""
    device, address = slot.get_device(), slot.data_ptr
    launch, function, metadata = _compiled(device)
    current_device, current_stream = torch._C._cuda_getDevice, torch._C._cuda_getCurrentRawStream

    def add(value: Tensor) -> None:
        usual = type(value) is Tensor and value.dtype is float32 and not value.ndim
        if not (usual and value.get_device() == device == current_device()):
            return otherwise(value)
        # The grid; two launch modes; two scratch buffers; and three arguments for profilers.
        launch(
            1, 1, 1, current_stream(device), function, False, False, None, None,
            metadata, None, None, None, address(), value.data_ptr(),
        )  # fmt: skip

    return add
