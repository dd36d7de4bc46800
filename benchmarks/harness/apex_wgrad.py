"""The one cuBLAS call of Apex's that stock's output layer needs for its accumulation fusion."""

import importlib.util
import sys
from types import ModuleType

import torch
from torch import Tensor

MODULE = "fused_weight_gradient_mlp_cuda"


def _add_weight_gradient(inputs: Tensor, output_gradient: Tensor, total: Tensor) -> None:
    torch.addmm(total, output_gradient.t(), inputs, out_dtype=torch.float32, out=total)


def provide() -> None:
    """Gives stock Megatron the same call through torch, unless Apex is installed."""
    if importlib.util.find_spec(MODULE) is None:
        sys.modules[MODULE] = ModuleType(MODULE)
        vars(sys.modules[MODULE]).update(wgrad_gemm_accum_fp32=_add_weight_gradient)
