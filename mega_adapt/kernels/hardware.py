"""Which GPU a tensor is on. Some kernels are tuned for Hopper, and some need its TMA."""

import functools

import torch


@functools.cache
def is_hopper(device: int) -> bool:
    is_nvidias = device >= 0 and not torch.version.hip
    return is_nvidias and torch.cuda.get_device_capability(device)[0] == 9
