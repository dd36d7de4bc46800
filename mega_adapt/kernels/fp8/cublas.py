"""cuBLAS's fp8 GEMM, from the library that torch has loaded.

torch's own `_scaled_mm` cannot add to its output, so each weight gradient would be written in fp32,
read again and added to `main_grad` in a pass of its own.
"""

import contextlib
import ctypes
import functools
from ctypes import byref, c_float, c_int8, c_int32, c_int64, c_size_t, c_void_p, sizeof
from typing import Any

import torch
from torch import Tensor

from ..internals import current_stream
from . import in_torch
from .options import Operand, Scaling

# From cublasLt.h and library_types.h.
_TYPES = {torch.float32: 0, torch.float16: 2, torch.bfloat16: 14}
_TYPES |= {torch.float8_e4m3fn: 28, torch.float8_e5m2: 29}
_COMPUTE_32F, _TRANSA, _FAST_ACCUM = 68, 3, 25
_SCALE_POINTERS, _SCALE_MODES, _VEC128, _BLK128X128 = (17, 18), (31, 32), 4, 5
FIRST_WITH_BLOCKS = 120900  # of its versions
_WORKSPACE = 32 * 2**20  # what NVIDIA advises for Hopper


@functools.cache
def _library() -> Any:
    return ctypes.CDLL(f"libcublasLt.so.{str(torch.version.cuda).partition('.')[0]}")


def version() -> int:
    return int(_library().cublasLtGetVersion())


def _call(name: str, *arguments: Any) -> None:
    if status := getattr(_library(), name)(*arguments):
        raise RuntimeError(f"In an fp8 GEMM, {name} failed with cublasStatus_t {status}.")


def gemm(a: Operand, b: Operand, out: Tensor, scaling: Scaling, add: bool, is_fast: bool) -> None:
    """out (+)= a @ b.T. It is contiguous, and as large on each side as the scales are long.

    `is_fast` leaves the whole sum in the tensor cores, which keep fewer bits.
    """
    if not out.is_cuda:  # in Triton's interpreter
        return in_torch.gemm(a, b, out, scaling, add, is_fast)
    with torch.cuda.device(out.device), contextlib.ExitStack() as stack:

        def made(kind: str, *arguments: Any) -> c_void_p:
            _call(f"cublasLt{kind}Create", byref(handle := c_void_p()), *arguments)
            stack.callback(_call, f"cublasLt{kind}Destroy", handle)
            return handle

        def matrix(tensor: Tensor, rows: int) -> tuple[c_void_p, c_void_p]:
            sizes = map(c_int64, (tensor.size(1), rows, tensor.size(1)))  # it counts by columns
            return c_void_p(tensor.data_ptr()), made("MatrixLayout", _TYPES[tensor.dtype], *sizes)

        product = made("MatmulDesc", _COMPUTE_32F, _TYPES[torch.float32])
        settings: dict[int, Any] = {_TRANSA: c_int32(1), _FAST_ACCUM: c_int8(is_fast)}
        for operand, pointer, mode in zip((b, a), _SCALE_POINTERS, _SCALE_MODES, strict=True):
            settings[pointer] = c_void_p(operand.scales.data_ptr())
            if scaling.by_block:
                settings[mode] = c_int32(_BLK128X128 if operand.is_weight else _VEC128)
        for name, value in settings.items():
            size = c_size_t(sizeof(value))
            _call("cublasLtMatmulDescSetAttribute", product, name, byref(value), size)
        result, workspace = matrix(out, len(out)), out.new_empty(_WORKSPACE, dtype=torch.uint8)
        _call(
            "cublasLtMatmul",
            *(c_void_p(torch.cuda.current_blas_handle()), product, byref(c_float(1))),
            *(*matrix(b.values, out.size(1)), *matrix(a.values, len(out)), byref(c_float(add))),
            *(*result, *result, None, c_void_p(workspace.data_ptr()), c_size_t(_WORKSPACE)),
            c_void_p(current_stream(out.get_device())),
        )
