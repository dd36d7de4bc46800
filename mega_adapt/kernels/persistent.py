"""The grid of a persistent kernel, whose programs take tile after tile and load ahead."""

import functools

import torch
import torch.distributed as dist

# One program fills a multiprocessor. Where NCCL's kernels hold some, one program for each would
# leave a few to run after all the others, and double the time. Shorter programs even that out.
WAVES_BESIDE_NCCL = 4


def programs(device: int) -> int:
    """Which program takes a tile has no effect on its bits."""
    alone = not dist.is_initialized() or dist.get_world_size() == 1
    return _multiprocessors(device) * (1 if alone else WAVES_BESIDE_NCCL)


@functools.cache
def _multiprocessors(device: int) -> int:
    return 3 if device < 0 else torch.cuda.get_device_properties(device).multi_processor_count
