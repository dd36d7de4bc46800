"""The layers' kernels. Their arithmetic is fp32, and each result is rounded once."""

from .activation import activate, activate_backward
from .norm import norm, norm_backward
from .rotary import join_qkv, packed_positions, rotate, split_qkv

__all__ = [
    "activate",
    "activate_backward",
    "join_qkv",
    "norm",
    "norm_backward",
    "packed_positions",
    "rotate",
    "split_qkv",
]
