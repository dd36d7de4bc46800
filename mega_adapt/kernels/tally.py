"""slot += value, for one fp32 number. Its time is all the host's, so the launch is kept bare."""

import functools
from collections.abc import Callable

import torch
import triton
import triton.language as tl


@triton.jit(do_not_specialize_on_alignment=["slot", "value"])
def _add_kernel(slot: tl.tensor, value: tl.tensor) -> None:
    tl.store(slot, tl.load(slot) + tl.load(value))


@functools.cache
def launcher(device: int) -> Callable[[int, int], None]:
    """Takes the two addresses. The device must be the current one."""
    with torch.cuda.device(device):
        compiled = _add_kernel.warmup(torch.float32, torch.float32, grid=(1,), num_warps=1)
        run, function, metadata = compiled.run, compiled.function, compiled.packed_metadata
    current_stream = torch._C._cuda_getCurrentRawStream

    def launch(slot: int, value: int) -> None:
        # As torch's own compiler calls it. The three Nones are for Triton's profiler.
        run(1, 1, 1, current_stream(device), function, metadata, None, None, None, slot, value)

    return launch
