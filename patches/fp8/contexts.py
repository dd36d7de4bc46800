"""Megatron's fp8 contexts. Without Transformer Engine they do nothing, and the job runs in bf16."""

import functools
import os
from collections.abc import Callable
from types import ModuleType
from typing import Any

from torch.compiler import is_compiling

from ..._engine import PatchError, Record
from ...ops._fp8 import Recipe, recipe_of, why_not_on_this_gpu
from .._megatron import bypass, fp8
from .._megatron.modes import has_te, megatron
from .._megatron.refusal import refuse


def with_our_recipe(original: Callable[..., Any], record: Record) -> Callable[..., Any]:
    def get_fp8_context(config: Any, layer_no: int = -1, is_init: bool = False) -> Any:
        if not config.fp8 or has_te():
            return original(config, layer_no, is_init)
        recipe = _recipe(config, record)
        if is_init:
            return original(config, layer_no, is_init)
        _refuse_a_patch_beneath(original, "get_fp8_context")
        if megatron("fp8_utils").is_first_last_bf16_layer(config, layer_no):
            return fp8.scope(None)
        record.note()
        return fp8.scope(recipe)

    return get_fp8_context


def _refuse_a_patch_beneath(original: Callable[..., Any], name: str) -> None:
    """We cannot call it, since what it wraps needs Transformer Engine."""
    if not is_compiling() and (reason := bypass.why_not_function(original, name, deep=False)):
        raise PatchError(
            f"Without Transformer Engine, fp8 needs our {name}, but {reason} before we patched "
            "it, and that patch would not run. Move `import mega_adapt` above it."
        )


def _recipe(config: Any, record: Record) -> Recipe:
    refuse(**dict.fromkeys(fp8.unserved(config), True))
    if config.fp8 not in ("e4m3", "hybrid"):
        raise ValueError(f"fp8 is 'e4m3' or 'hybrid', not {config.fp8!r}.")
    name = fp8.name_of_recipe(config)
    if reason := why_not_on_this_gpu(by_block := name == "blockwise"):
        raise ValueError(f"fp8 with the recipe {name} cannot run here: {reason}.")
    if name == "delayed":
        record.note("the recipe delayed runs with each tensor's current scale, and no history")
    # Transformer Engine's own switches.
    if by_block:
        is_rounded = os.environ.get("NVTE_FP8_BLOCK_SCALING_FP32_SCALES") != "1"
    else:
        is_rounded = os.environ.get("NVTE_FP8_CURRENT_SCALING_POWER_2_SCALES") == "1"
    return recipe_of(config.fp8 == "hybrid", by_block, is_rounded)


def in_16_bits(original: Callable[..., Any], record: Record) -> Callable[..., Any]:
    def get_fp8_disabled_context(config: Any, is_init: bool = False) -> Any:
        if is_init or has_te() or not config.fp8:
            return original(config, is_init)
        _refuse_a_patch_beneath(original, "get_fp8_disabled_context")
        return fp8.scope(None)

    return get_fp8_disabled_context


def with_megatrons_checkpoint(original: Callable[..., Any], record: Record) -> Callable[..., Any]:
    """Megatron asks for Transformer Engine's under fp8, for a history of scales that we lack."""

    def te_checkpoint(
        forward_func: Any,
        distribute_saved_activations: bool,
        get_rng_state_tracker: Any,
        tp_group: Any,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        if has_te() or not record.takes():
            settings = distribute_saved_activations, get_rng_state_tracker, tp_group
            return original(forward_func, *settings, *args, **kwargs)
        _refuse_a_patch_beneath(original, "te_checkpoint")
        function = functools.partial(forward_func, **kwargs) if kwargs else forward_func
        return megatron("tensor_parallel").checkpoint(function, distribute_saved_activations, *args)

    return te_checkpoint


def from_extension(module: ModuleType, record: Record) -> Callable[..., Any]:
    def te_checkpoint(*args: Any, **kwargs: Any) -> Any:
        return megatron("extensions.transformer_engine").te_checkpoint(*args, **kwargs)

    return te_checkpoint
