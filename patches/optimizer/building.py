"""Megatron builds the precision-aware optimizer without Transformer Engine, and offloads safely."""

import contextlib
import inspect
import sys
from collections.abc import Callable
from typing import Any

from ..._engine import Record
from .._megatron.modes import megatron
from .._megatron.overrides import overriding
from . import offloaded, precision_aware

_TES_MODULE = "transformer_engine.pytorch.optimizers"


def _needs_our_adam(config: Any) -> bool:
    if not config.use_precision_aware_optimizer or config.optimizer_cpu_offload:
        return False
    return not megatron("optimizer.distrib_optimizer").USING_TE_OPTIMIZER


def _as_with_te(namespace: dict[str, Any], **more: Any) -> contextlib.AbstractContextManager[None]:
    return overriding(namespace, is_te_min_version=lambda *_, **__: True, **more)


def finding_our_adam(original: Callable[..., Any], record: Record) -> Callable[..., Any]:
    """The config looks for Transformer Engine's Adam, and for a release that has remainders."""
    namespace = inspect.unwrap(original).__globals__

    def check(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not (record.enabled and _needs_our_adam(self)):
            return original(self, *args, **kwargs)
        with _as_with_te(namespace), overriding(sys.modules, **{_TES_MODULE: precision_aware}):
            return original(self, *args, **kwargs)

    return check


def with_our_adam(original: Callable[..., Any], record: Record) -> Callable[..., Any]:
    namespace, signature = inspect.unwrap(original).__globals__, inspect.signature(original)

    def build(*args: Any, **kwargs: Any) -> Any:
        given = signature.bind(*args, **kwargs).arguments
        config, groups = given["config"], given["param_groups"] or ()
        if record.enabled and config.optimizer_cpu_offload:
            count = sum(each.numel() for group in groups for each in group["params"])
            offloaded.require_memory("masters", 4 * count * config.optimizer_offload_fraction)
        if not (record.enabled and _needs_our_adam(config)):
            return original(*args, **kwargs)
        # Also on a rank that trains nothing, and so builds no Adam.
        types = config.main_params_dtype, config.exp_avg_dtype, config.exp_avg_sq_dtype
        precision_aware.refuse_other_types(*types, getattr(config, "optimizer_cuda_graph", False))
        record.note()
        record.beyond_stock = "stock's precision-aware optimizer needs Transformer Engine"
        with (
            _as_with_te(namespace, USING_PYTORCH_OPTIMIZER=False, Adam=precision_aware.FusedAdam),
            overriding(megatron("optimizer.distrib_optimizer"), Adam=precision_aware.FusedAdam),
        ):
            return original(*args, **kwargs)

    return build
