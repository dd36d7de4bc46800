"""`gradient_accumulation_fusion` where Apex's extension is missing. Where it is there, it is used.

Our stand-in is shown to Megatron alone: other libraries would take it for Apex.
"""

import inspect
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from torch import Tensor

from ..._engine import Record, feature_named
from ...ops.linear.wgrad import add_weight_gradient
from .._megatron.overrides import overriding

_LAYER = feature_named("grad_buckets").record("ColumnParallelLinear.__init__")
_EXTENSION = "fused_weight_gradient_mlp_cuda"


def _accumulate(inputs: Tensor, output_gradient: Tensor, main_grad: Tensor) -> None:
    _LAYER.note()
    add_weight_gradient(inputs, output_gradient, main_grad)


_stand_in = ModuleType(_EXTENSION)
vars(_stand_in).update(wgrad_gemm_accum_fp32=_accumulate, wgrad_gemm_accum_fp16=_accumulate)


def allowing_fusion(original: Callable[..., None], record: Record) -> Callable[..., None]:
    layers = inspect.unwrap(original).__globals__
    lacks_apex = layers.setdefault(_EXTENSION, _stand_in) is _stand_in

    def __init__(*args: Any, **kwargs: Any) -> None:
        fused = getattr(kwargs.get("config"), "gradient_accumulation_fusion", False)
        if not (fused and lacks_apex and _LAYER.takes()):
            return original(*args, **kwargs)
        with overriding(layers, _grad_accum_fusion_available=True):
            original(*args, **kwargs)

    return __init__


def draining(original: Callable[..., None], record: Record) -> Callable[..., None]:
    def drain_embedding_wgrad_compute(*args: Any, **kwargs: Any) -> None:
        # Megatron's layers have tried to import it. This function imports it again.
        if _EXTENSION in sys.modules:
            return original(*args, **kwargs)
        record.note()
        with overriding(sys.modules, **{_EXTENSION: _stand_in}):
            original(*args, **kwargs)

    return drain_embedding_wgrad_compute
