"""Puts our modules where Megatron's specs look for Transformer Engine's."""

import inspect
from collections.abc import Callable
from types import ModuleType
from typing import Any

from ..._engine import Record
from .._megatron.modes import has_te
from .._megatron.overrides import overriding
from .._megatron.refusal import refuse
from .norms import te_norm
from .presence import stands_in


def our_module(extension: ModuleType, record: Record) -> Any:
    from . import attention, grouped_linears, linears

    module_class = (vars(attention) | vars(grouped_linears) | vars(linears))[record.patch.name]
    module_class.record = record
    return module_class


def our_activation(module: ModuleType, record: Record) -> type:
    from .activation import TEActivationOp

    return TEActivationOp


def our_fused_mlp(module: ModuleType, record: Record) -> type:
    from .fused_mlp import TEFusedMLP

    return TEFusedMLP


def choosing_our_fused_mlp(original: Callable[..., type], record: Record) -> Callable[..., type]:
    def mlp_module(self: Any, grouped: bool = False) -> type:
        if not (self._use_te_op_fuser and stands_in(record)):
            return original(self, grouped)
        from .fused_mlp import TEFusedMLP

        refuse(use_grouped_gemm_for_dense_mlp=grouped)
        return TEFusedMLP

    return mlp_module


def from_extension(module: ModuleType, record: Record) -> Any:
    from megatron.core.extensions import transformer_engine

    return getattr(transformer_engine, record.patch.name)


def provider(module: ModuleType, record: Record) -> Callable[..., Any]:
    def build_provider(*args: Any, **kwargs: Any) -> Any:
        from megatron.core.extensions.transformer_engine_spec_provider import TESpecProvider

        return TESpecProvider(*args, **kwargs)

    return build_provider


def our_norm(original: Callable[..., Any], record: Record) -> Callable[..., Any]:
    def __new__(
        cls: type, config: Any, hidden_size: int, eps: float = 1e-5, *args: Any, **kwargs: Any
    ) -> Any:
        if stands_in(record):
            return te_norm(config, hidden_size, eps)
        return original(cls, config, hidden_size, eps, *args, **kwargs)

    return __new__


def as_with_a_recent_te(original: Callable[..., Any], record: Record) -> Callable[..., Any]:
    """The provider works around faults of old releases, which our modules do not have."""
    namespace = inspect.unwrap(original).__globals__

    def choose_module(*args: Any, **kwargs: Any) -> Any:
        # Megatron builds some specs at import, which is no reason to report that we ran.
        if has_te() or not record.enabled:
            return original(*args, **kwargs)
        with overriding(namespace, is_te_min_version=lambda *_, **__: True):
            return original(*args, **kwargs)

    return choose_module


def with_our_final_norm(original: Callable[..., Any], record: Record) -> Callable[..., Any]:
    """Its `_extra_state` is what Transformer Engine's final norm asks of a checkpoint."""
    namespace = inspect.unwrap(original).__globals__

    def _get_block_submodules(config: Any, spec: Any, *args: Any, **kwargs: Any) -> Any:
        from megatron.core.extensions.transformer_engine import TENorm

        if not (_names_our_projection(spec) and stands_in(record)):
            return original(config, spec, *args, **kwargs)
        with overriding(namespace, LayerNormImpl=TENorm):
            return original(config, spec, *args, **kwargs)

    return _get_block_submodules


def _names_our_projection(spec: Any) -> bool:
    from megatron.core.extensions.transformer_engine import TERowParallelLinear

    for name in "submodules", "self_attention", "submodules", "linear_proj":
        spec = getattr(spec, name, None)
    return spec is TERowParallelLinear


def with_latent_projections(original: Callable[..., None], record: Record) -> Callable[..., None]:
    namespace = inspect.unwrap(original).__globals__

    def __init__(self: Any, config: Any, *args: Any, **kwargs: Any) -> None:
        from megatron.core.extensions.transformer_engine import TELinear, TENorm

        if not (getattr(config, "moe_latent_size", None) and stands_in(record)):
            return original(self, config, *args, **kwargs)
        with overriding(namespace, HAVE_TE=True, TELinear=TELinear, TENorm=TENorm):
            original(self, config, *args, **kwargs)

    return __init__
