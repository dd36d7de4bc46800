"""The norms of both layer specs: torch's, with Transformer Engine's zero-centred gamma."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...._engine import Record
from ..norm import normalize
from .module import StandIn


class _Norm(torch.nn.Module):
    weight: Any
    eps: Any
    bias: Any
    zero_centered_gamma = False
    returns_residual = False

    def reset_parameters(self) -> None:
        super().reset_parameters()  # type: ignore[misc]
        if self.zero_centered_gamma:
            torch.nn.init.zeros_(self.weight)

    def forward(self, x: Tensor) -> Tensor:
        bias = self.bias if isinstance(self, torch.nn.LayerNorm) else None
        return normalize(x, self.weight, bias, self.eps, self.zero_centered_gamma)


class RMSNorm(_Norm, torch.nn.RMSNorm):
    pass


class LayerNorm(_Norm, torch.nn.LayerNorm):
    pass


class _TENorm(StandIn, _Norm):
    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.to(self.weight.dtype))  # the residual may be in fp32


class TERMSNorm(_TENorm, RMSNorm):
    pass


class TELayerNorm(_TENorm, LayerNorm):
    pass


def te_norm(config: Any, hidden_size: int, eps: float) -> _Norm:
    """What Megatron's `TENorm` builds."""
    kinds: dict[str, Any] = {"RMSNorm": TERMSNorm, "LayerNorm": TELayerNorm}
    if config.normalization not in kinds:
        raise ValueError(f"normalization is RMSNorm or LayerNorm, not {config.normalization!r}.")
    device = "cpu" if config.use_cpu_initialization else torch.cuda.current_device()
    norm = kinds[config.normalization](hidden_size, eps, device=device, dtype=config.params_dtype)
    norm.zero_centered_gamma = config.layernorm_zero_centered_gamma
    norm.reset_parameters()
    for parameter in norm.parameters():
        parameter.sequence_parallel = config.sequence_parallel
    if config.normalization == "RMSNorm":
        norm.weight.is_rmsnorm_weight = True
    return norm


def for_local_spec(original: Callable[..., Any], record: Record) -> Callable[..., Any]:
    def __new__(cls: type, config: Any, *args: Any, **kwargs: Any) -> Any:
        plain = copy.copy(config)
        plain.layernorm_zero_centered_gamma = False
        plain.persist_layer_norm = plain.memory_efficient_layer_norm = False  # Apex's kernels
        norm = original(cls, plain, *args, **kwargs)
        # Megatron's own module stays, with whatever this release has marked on it.
        norm.__class__ = {torch.nn.RMSNorm: RMSNorm, torch.nn.LayerNorm: LayerNorm}[type(norm)]
        norm.zero_centered_gamma = config.layernorm_zero_centered_gamma
        norm.reset_parameters()
        return norm

    return __new__
