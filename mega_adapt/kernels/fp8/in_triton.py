"""The fp8 kernels. None makes the host wait."""

from .cast import cast, cast_weights
from .cublas import gemm
from .grouped_gemm import grouped_gemm, weight_gradients

__all__ = ["cast", "cast_weights", "gemm", "grouped_gemm", "weight_gradients"]
