"""When a whole step goes to stock. Each reason holds on every rank, or on none."""

import functools
from collections.abc import Sequence
from typing import Any

from ..._engine import owner

_FLAGS = (
    "use_precision_aware_optimizer",
    "optimizer_cpu_offload",
    "optimizer_cuda_graph",
    "reuse_grad_buf_for_mxfp8_param_ag",
)
_LIMITS = ("embedding_min_norm", "dsa_indexer_clip_grad")  # None turns them off
_CLASSES = ("Float16OptimizerWithFloat16Params", "FP32Optimizer", "DistributedOptimizer")
# What our step does the work of, and so never calls.
_SKIPPED_METHODS = (
    "prepare_grads",
    "get_grad_norm",
    "clip_grad_norm",
    "_copy_model_grads_to_main_grads",
    "_unscale_main_grads_and_check_for_nan",
    "_post_optimizer_step",
    "_copy_main_params_to_model_params",
)
_SKIPPED_FUNCTIONS = ("get_grad_norm_fp32", "clip_grad_by_total_norm_fp32")
_is_megatrons = functools.lru_cache(maxsize=64)(owner.is_megatrons)


def of(top: Any, optimizers: Sequence[Any]) -> str | None:
    from megatron.core.optimizer import optimizer as module

    if not optimizers:
        return "the chain is empty"
    chained = hasattr(top, "chained_optimizers")
    if chained and (reason := _foreign(top, ("ChainedOptimizer",))):
        return reason
    for optimizer in optimizers:
        if reason := _foreign(optimizer, _CLASSES) or _other_mode(optimizer):
            return reason
    if reason := _replaced(module, _SKIPPED_FUNCTIONS):
        return reason
    for name in getattr(module, "SEPARATE_GRAD_NORM_GROUPS", ()):
        if top.has_grad_norm_group(name):  # the ranks agree on this at the first call
            return f"the {name} parameters are clipped by a norm of their own"
    return None


def _foreign(optimizer: Any, classes: Sequence[str]) -> str | None:
    megatrons = next(filter(_is_megatrons, type(optimizer).__mro__), object)
    if megatrons.__name__ not in classes:
        return f"the optimizer is a {type(optimizer).__name__}"
    return _replaced(optimizer, _SKIPPED_METHODS)


def _replaced(holder: Any, names: Sequence[str]) -> str | None:
    for name in names:
        found = getattr(holder, name, None)
        if found is not None and not _is_megatrons(getattr(found, "__func__", found)):
            return f"{name} was replaced by {owner.author(found)}"
    return None


def _other_mode(optimizer: Any) -> str | None:
    config = optimizer.config
    if config.optimizer != "adam":
        return f"the optimizer is {config.optimizer}"
    for name in _FLAGS:
        if getattr(config, name, False):
            return f"{name} is set"
    for name in _LIMITS:
        if getattr(config, name, None) is not None:
            return f"{name} is set"
    if getattr(getattr(optimizer, "ddp_config", None), "use_megatron_fsdp", False):
        return "the model is wrapped in FSDP"
    for group in optimizer.param_groups:
        if group.get("is_dsa_indexer"):
            return "the indexer's norm is measured apart"
        if group["params"] and hasattr(group["params"][0], "device_mesh"):
            return "the model is wrapped in FSDP"
    return None
