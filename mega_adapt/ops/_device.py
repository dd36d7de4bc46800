"""Chooses between a Triton kernel and its torch twin."""

import os

from torch import Tensor


def takes_triton(tensor: Tensor) -> bool:
    return tensor.is_cuda or os.environ.get("TRITON_INTERPRET") == "1"
