"""An fp32 router's logits, from bf16 tokens that stay in bf16."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..._engine import NotNeeded, Record
from ...ops._device import why_unsupported
from ...ops.moe.routing_logits import HAS_OUT_DTYPE, fp32_logits
from .._megatron import bypass, verify
from .._megatron.modes import is_batch_invariant


def without_casts(original: Callable[..., Tensor], record: Record) -> Callable[..., Tensor]:
    def router_gating_linear(
        inp: Tensor, weight: Tensor, bias: Tensor | None, router_dtype: torch.dtype
    ) -> Tensor:
        if not record.takes(
            _why_stock(inp, weight, bias, router_dtype) or bypass.why_not_body(original)
        ):
            return original(inp, weight, bias, router_dtype)
        if verify.is_due(record):
            verify.compare(record, fp32_logits, _in_torch, (inp, weight, bias))
        return fp32_logits(inp, weight, bias)

    return router_gating_linear


def _why_stock(inp: Tensor, weight: Tensor, bias: Tensor | None, router_dtype: Any) -> str | None:
    if router_dtype != torch.float32 or not inp.dtype == weight.dtype == torch.bfloat16:
        return NotNeeded("it is not an fp32 router in a bf16 model")
    if inp.dim() < 2:
        return "the input has one dimension"
    if is_batch_invariant():
        return "batch-invariant mode is on"
    return why_unsupported(inp, weight, bias) if HAS_OUT_DTYPE else "torch.mm has no out_dtype"


def _in_torch(inp: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    logits = inp.float() @ weight.float().t()
    return logits if bias is None else logits + bias
