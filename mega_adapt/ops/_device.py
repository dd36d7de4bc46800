"""Chooses between a Triton kernel and its torch twin."""

import functools
import importlib
import importlib.util
import os
from types import ModuleType

import torch
from torch import Tensor

FLOAT_TYPES = (torch.float32, torch.float16, torch.bfloat16)  # those that the kernels take
# torch brings its own Triton, under one of several package names, or none.
HAS_TRITON = importlib.util.find_spec("triton") is not None


def lacks_kernels(tensor: Tensor) -> str | None:
    return None if HAS_TRITON or not tensor.is_cuda else "Triton is not installed"


@functools.cache
def _load(family: str, triton: bool) -> ModuleType:
    # On first use, since Triton may be missing.
    name = f"..kernels.{family}.in_{'triton' if triton else 'torch'}"
    return importlib.import_module(name, __package__)


def kernels_for(family: str, tensor: Tensor) -> ModuleType:
    return _load(family, tensor.is_cuda or os.environ.get("TRITON_INTERPRET") == "1")
