"""The experts' kernels. They sum in fp32 and in a fixed order, and never make the host wait."""

from .activation import activation_backward, weighted_activation
from .grouped_gemm import gathered_gemm, gemm_and_activation, grouped_gemm
from .routing import choose_experts, choose_experts_backward
from .rows import combine, gather
from .sorting import sort
from .weight_gradients import weight_gradients

__all__ = [
    "activation_backward",
    "choose_experts",
    "choose_experts_backward",
    "combine",
    "gather",
    "gathered_gemm",
    "gemm_and_activation",
    "grouped_gemm",
    "sort",
    "weight_gradients",
    "weighted_activation",
]
