"""Which fp8 recipe a linear layer runs under, and which of Megatron's options we lack."""

import contextlib
import contextvars
import functools
import os
import sys
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from ..._engine import Record, feature_named
from ...kernels.internals import running_node
from ...ops._fp8 import Recipe, recipe_of, why_not_on_this_gpu
from . import bypass

TOLERANCE = 0.2  # for `verify`: the experts' GEMMs in fp8 are about 0.1 from those in 16 bits
_RECIPES = "tensorwise", "blockwise", "delayed"
# Each must have this value.
_LACKING = {
    **dict.fromkeys(["fp8_dot_product_attention", "fp8_multi_head_attention"], False),
    "fp8_wgrad": True,
    "fp8_recipe_attrs": None,
    "cuda_graph_impl": "none",  # Megatron's graphs ask Transformer Engine about fp8
    "overlap_moe_expert_parallel_comm": False,  # under fp8 it frees the experts' input
}
_TENSORS = "transformer_engine.pytorch.tensor"
_QUANTIZERS = {
    "Float8CurrentScaling": (f"{_TENSORS}.float8_tensor", "Float8CurrentScalingQuantizer"),
    "Float8BlockScaling": (f"{_TENSORS}.float8_blockwise_tensor", "Float8BlockQuantizer"),
}
_QUANTIZING = "__init__", "__call__", "quantize", "quantize_impl", "update_quantized"
_OUTSIDE: Any = object()
_LAST = "_mega_adapt_fp8"
_scope = contextvars.ContextVar[Recipe | None]("fp8", default=_OUTSIDE)


def record() -> Record:
    return feature_named("fp8").record("get_fp8_context")


def unserved(settings: Any) -> list[str]:
    """Of a config, or of the parsed arguments."""
    if not getattr(settings, "fp8", None):
        return []
    if not feature_named("fp8").on:
        return [f"--fp8-format (fp8={settings.fp8!r}) while the feature fp8 is off"]
    values = {name: getattr(settings, name, None) for name in _LACKING}
    asked = [f"{name}={v!r}" for name, v in values.items() if v not in (None, _LACKING[name])]
    if (name := name_of_recipe(settings)) not in _RECIPES:
        asked.append(f"--fp8-recipe {name}")
    if os.environ.get("NVTE_BACKWARD_OVERRIDE"):
        asked.append("NVTE_BACKWARD_OVERRIDE")
    return [f"fp8 and {each}" for each in asked]


def name_of_recipe(settings: Any) -> str:
    name: Any = getattr(settings, "fp8_recipe", "delayed")
    return str(getattr(name, "value", name))


@contextlib.contextmanager
def scope(recipe: Recipe | None) -> Iterator[None]:
    token = _scope.set(recipe)
    try:
        yield
    finally:
        _scope.reset(token)


def can_run_in(module: Any) -> bool:
    """Transformer Engine's linear layers and our stand-ins can, and Megatron's own cannot."""
    return hasattr(module, "fuse_wgrad_accumulation")


def recipe_for(stand_in: Any) -> Recipe | None:
    """Whoever recomputes a layer need not enter its scope again: it then runs as it last did."""
    if not stand_in.config.fp8:
        return None
    if (recipe := _scope.get()) is _OUTSIDE:
        if running_node() is not None:  # in backward
            return vars(stand_in).get(_LAST)
        recipe = None
        record().note("a linear layer is called outside get_fp8_context, and so runs in 16 bits")
    vars(stand_in)[_LAST] = recipe
    return recipe


def recipe_of_te(config: Any, *weights: Tensor) -> Recipe | str:
    """Inside Transformer Engine's fp8_autocast. Or the reason why its own modules must run."""
    state = sys.modules["transformer_engine.pytorch.fp8"].FP8GlobalStateManager
    recipe = state.get_fp8_recipe()
    kind: Any = type(recipe)
    quantizer = _QUANTIZERS.get(name := kind.__name__)
    if quantizer is None or not state.is_fp8_enabled():
        return f"Transformer Engine keeps the scales of {name}"
    if asked := unserved(config) if config.fp8 else ["an fp8_autocast of the script's own"]:
        return f"we lack {asked[0]}"
    if repr(recipe) != _usual(kind, recipe.fp8_format):  # `==` leaves out the casts
        return "the fp8 recipe has options of its own"
    if any(size % 16 for each in weights for size in each.shape):
        return "a side of a weight is no multiple of 16"
    by_block, module = name == "Float8BlockScaling", sys.modules[quantizer[0]]
    is_rounded = recipe.fp8_quant_fwd_inp.power_2_scale
    return (
        why_not_on_this_gpu(by_block)
        or bypass.why_not(getattr(module, quantizer[1]), *_QUANTIZING, deep=False)
        or recipe_of(recipe.fp8_format.name == "HYBRID", by_block, is_rounded)
    )


@functools.cache
def _usual(kind: Any, formats: Any) -> str:
    return repr(kind(fp8_format=formats))
