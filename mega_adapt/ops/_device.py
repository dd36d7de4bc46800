"""Which tensors the kernels take, and the choice between a Triton kernel and its torch twin."""

import functools
import importlib
import importlib.util
import os
from types import ModuleType

import torch
from torch import Tensor
from torch.compiler import is_compiling

from ..kernels.internals import in_torch_func

FLOAT_TYPES = (torch.float32, torch.float16, torch.bfloat16)  # those that the kernels take
_PLAIN = (Tensor, torch.nn.Parameter)
# torch brings its own Triton, under one of several package names, or none.
HAS_TRITON = importlib.util.find_spec("triton") is not None


def lacks_kernels(tensor: Tensor) -> str | None:
    return None if HAS_TRITON or not tensor.is_cuda else "Triton is not installed"


def why_unsupported(x: Tensor, *others: Tensor | None) -> str | None:
    if is_compiling():
        return "torch.compile fuses this itself"
    if in_torch_func():
        return "it is called inside a torch.func transform"
    if not (x.is_cuda or x.is_cpu):
        return f"a tensor is on {x.device.type}"
    if torch.is_autocast_enabled("cuda" if x.is_cuda else "cpu"):
        return "autocast is on"
    device = x.get_device()
    for tensor in (x, *others):
        if tensor is None:
            continue
        if type(tensor) not in _PLAIN:
            return f"a tensor is a {type(tensor).__name__}"
        if tensor.dtype not in FLOAT_TYPES:
            return f"a tensor is in {tensor.dtype}"
        if tensor.get_device() != device:
            return "the tensors are on different devices"
    return lacks_kernels(x)


@functools.cache
def _load(family: str, triton: bool) -> ModuleType:
    # On first use, since Triton may be missing.
    name = f"..kernels.{family}.in_{'triton' if triton else 'torch'}"
    return importlib.import_module(name, __package__)


def kernels_for(family: str, tensor: Tensor) -> ModuleType:
    return _load(family, tensor.is_cuda or os.environ.get("TRITON_INTERPRET") == "1")


def kernels_of(family: str, tensor: Tensor) -> ModuleType:
    """Inside an autograd function. Gradients are on there only under `create_graph`."""
    return _load(family, False) if torch.is_grad_enabled() else kernels_for(family, tensor)
