"""What the norms of both layer specs compute: by our kernel, or else by torch's."""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._engine import feature_named
from ...kernels.norm import in_torch
from ...kernels.norm.options import Norm
from ...ops.norm import norm, why_no_norm
from .._megatron import bypass, verify
from .._megatron.modes import is_traced

_RECORD = feature_named("layers").record("WrappedTorchNorm.__new__")


def normalize(
    x: Tensor, weight: Tensor, bias: Tensor | None, eps: float | None, zero_centered_gamma: bool
) -> Tensor:
    """LayerNorm, or RMSNorm where there is no bias."""
    if eps is not None and not is_traced(_RECORD) and _RECORD.takes(_why_torch(x, weight, bias)):
        options = Norm(float(eps), bias is None, zero_centered_gamma)
        if verify.is_due(_RECORD):
            ours, twin = (functools.partial(f, options=options) for f in (norm, in_torch.norm))
            verify.compare(_RECORD, ours, twin, (x, weight, bias))
        return norm(x, weight, bias, options)
    if not zero_centered_gamma:
        return _by_torch(x, weight, bias, eps)
    wide = torch.promote_types(x.dtype, torch.float32)  # in bf16, adding 1 would lose a small gamma
    bias = None if bias is None else bias.to(wide)
    return _by_torch(x.to(wide), weight.to(wide) + 1, bias, eps).to(x.dtype)


def _why_torch(x: Tensor, weight: Tensor, bias: Tensor | None) -> str | None:
    return why_no_norm(x, weight, bias) or bypass.why_not(F, "rms_norm", "layer_norm")


def _by_torch(x: Tensor, weight: Tensor, bias: Tensor | None, eps: Any) -> Tensor:
    if bias is None:
        return F.rms_norm(x, weight.shape, weight, eps)
    return F.layer_norm(x, weight.shape, weight, bias, eps)
