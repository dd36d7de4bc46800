"""The norms of both layer specs: torch's, with Transformer Engine's zero-centred gamma."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..._engine import Record, feature_named
from .._megatron import bypass
from .._megatron.modes import is_traced
from .._megatron.overrides import overriding
from .module import WithWeights, device_for
from .normalize import normalize

_RECORD = feature_named("layers").record("WrappedTorchNorm.__new__")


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
        kind = torch.nn.LayerNorm if isinstance(self, torch.nn.LayerNorm) else torch.nn.RMSNorm
        if is_traced(_RECORD):
            return self._normalize(x) if self.zero_centered_gamma else super().forward(x)
        if (reason := bypass.why_not(kind, "forward")) is None:
            return self._normalize(x)
        _RECORD.takes(reason)
        if not self.zero_centered_gamma:
            return super().forward(x)
        with overriding(self, weight=self.weight + 1):
            return super().forward(x)

    def _normalize(self, x: Tensor) -> Tensor:
        bias = self.bias if isinstance(self, torch.nn.LayerNorm) else None
        return normalize(x, self.weight, bias, self.eps, self.zero_centered_gamma)


class RMSNorm(_Norm, torch.nn.RMSNorm):
    pass


class LayerNorm(_Norm, torch.nn.LayerNorm):
    pass


class _TENorm(WithWeights, _Norm):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        # torch's constructor resets the parameters, which would take them off the meta device.
        vars(self)["reset_parameters"] = lambda: None
        super().__init__(*args, **kwargs)
        del self.reset_parameters

    def _initialize(self, name: str, values: Tensor) -> None:
        values.fill_(name == "weight" and not self.zero_centered_gamma)

    def forward(self, x: Tensor) -> Tensor:
        return self._normalize(x.to(self.weight.dtype))  # the residual may be in fp32


class TERMSNorm(_TENorm, RMSNorm):
    pass


class TELayerNorm(_TENorm, LayerNorm):
    pass


def check_normalization(config: Any) -> str:
    if config.normalization not in ("RMSNorm", "LayerNorm"):
        raise ValueError(f"normalization is RMSNorm or LayerNorm, not {config.normalization!r}.")
    return str(config.normalization)


def te_norm(config: Any, hidden_size: int, eps: float) -> _Norm:
    """What Megatron's `TENorm` builds."""
    kind: Any = TERMSNorm if check_normalization(config) == "RMSNorm" else TELayerNorm
    norm = kind(hidden_size, eps, device=device_for(config), dtype=config.params_dtype)
    norm.zero_centered_gamma = config.layernorm_zero_centered_gamma
    norm.sequence_parallel = config.sequence_parallel
    norm.reset_parameters(defer_init=norm.weight.is_meta)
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
