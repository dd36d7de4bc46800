"""Which tensors the layers' kernels take, and which kernels serve them."""

from types import ModuleType

import torch
from torch import Tensor
from torch.compiler import is_compiling

from ...kernels.internals import in_torch_func
from ...kernels.layers import in_torch
from .._device import FLOAT_TYPES, kernels_for, lacks_kernels

_PLAIN = (Tensor, torch.nn.Parameter)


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


def kernels_of(x: Tensor) -> ModuleType:
    """Inside an autograd function. Gradients are on there only under `create_graph`."""
    return in_torch if torch.is_grad_enabled() else kernels_for("layers", x)
