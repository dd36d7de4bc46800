"""Places where a release uses Transformer Engine without asking whether it is there."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from packaging.version import Version
from torch import Tensor

from ..._engine import Record
from ...ops.linear.wgrad import weight_gradient
from .._megatron.refusal import refuse
from .presence import stands_in


def class_of_no_tensor(module: ModuleType, record: Record) -> type:
    """Latent attention asks whether a tensor is an instance of it."""
    return type(record.patch.name, (), {"__module__": module.__name__})


def nothing(module: ModuleType, record: Record) -> None:
    """0.16's router compares the name with None, and never defines it."""


def never_an_inference_layer(original: Callable[..., bool], record: Record) -> Callable[..., bool]:
    """MTP asks. If Megatron was imported before us, the classes that it asks about are mocks."""
    return lambda module: not stands_in(record) and original(module)


def without_fp8(original: Callable[..., None], record: Record) -> Callable[..., None]:
    """Up to 0.19, recomputing a norm or an activation asks Transformer Engine about fp8."""

    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        self.fp8 = self.fp8 and not stands_in(record)

    return __init__


def with_fp32_outputs(original: Callable[..., Tensor], record: Record) -> Callable[..., Tensor]:
    """`--output-logit-dtype` asks Transformer Engine for a GEMM that does not round its sums."""

    def _linear_forward(
        input: Tensor, weight: Tensor, bias: Tensor | None, output_dtype: torch.dtype | None
    ) -> Tensor:
        if output_dtype is None or output_dtype == input.dtype or not stands_in(record):
            return original(input, weight, bias, output_dtype)
        refuse(**{f"logit_dtype={output_dtype} on {input.dtype}": output_dtype != torch.float32})
        # A weight gradient is such a GEMM, of transposed matrices.
        rows = input.reshape(-1, input.size(-1))
        output = weight_gradient(weight.to(input.dtype).t(), rows.t())
        # Not a view: a loss may write over the logits, which autograd would then forbid.
        output = output.view(*input.shape[:-1], len(weight)).detach()
        return output if bias is None else output.add_(bias)

    return _linear_forward


def comparable_version(original: Callable[[], Any], record: Record) -> Callable[[], Any]:
    """Up to 0.17, a missing Transformer Engine has the version None, and comparing that raises."""
    return lambda: original() or (Version("0.0.0") if record.enabled else None)
