"""When a whole step goes to stock. The collectives are the same, so one rank may go alone."""

from collections.abc import Sequence
from typing import Any

from .._megatron import bypass

_MEGATRON = "megatron.core."
_FLAGS = "optimizer_cuda_graph", "reuse_grad_buf_for_mxfp8_param_ag"
_LIMITS = ("embedding_min_norm", "dsa_indexer_clip_grad")  # None turns them off
_CLASSES = ("Float16OptimizerWithFloat16Params", "FP32Optimizer", "DistributedOptimizer")
# What a chain calls of its members. We do part of their work, and hand the rest no gradients.
_METHODS = (
    *("prepare_grads", "get_grad_norm", "clip_grad_norm", "count_zeros", "step_with_ready_grads"),
    *("get_grads_for_grad_norm", "get_main_grads_for_grad_norm"),
)
_NOT_SKIPPED = (
    *("get_grad_stats_parallel_group", "has_grad_norm_group"),
    "start_param_sync_for_bucket_group_subset",
)


def of(step: Any, top: Any, optimizers: Sequence[Any]) -> str | None:
    if not optimizers:
        return "the chain is empty"
    chained = hasattr(top, "chained_optimizers")
    if chained and (reason := _other_class(top, ("ChainedOptimizer",))):
        return reason
    for optimizer in optimizers:
        if reason := (
            _other_class(optimizer, _CLASSES)
            or _other_mode(optimizer)
            or bypass.why_not(optimizer, *_METHODS, but=_NOT_SKIPPED)
        ):
            return reason
    return bypass.why_not_body(step, top, but=_NOT_SKIPPED)


def _other_class(optimizer: Any, classes: Sequence[str]) -> str | None:
    """A user's subclass is judged by its methods."""
    megatrons = (base for base in type(optimizer).__mro__ if base.__module__.startswith(_MEGATRON))
    known = next(megatrons, object).__name__ in classes
    return None if known else f"the optimizer is a {type(optimizer).__name__}"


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
