"""The `fp8` feature: Megatron's fp8 recipes, on our linear op and our experts' GEMMs.

These patches do what Megatron leaves to Transformer Engine, where that is missing. The linear
layers and the experts read the recipe themselves, from `_megatron/fp8.py`.
"""

from collections.abc import Callable
from typing import Any

from ..._engine import Feature, Patch, deferred_imports
from .._megatron.homes import EXTENSION

with deferred_imports(__name__):  # they import torch
    from . import contexts as _contexts
    from . import modules as _modules

_UTILS = ("megatron.core.fp8_utils",)
_BLOCK = ("megatron.core.transformer.transformer_block",)
# In some release, each imports te_checkpoint only if it finds Transformer Engine.
_CHECKPOINTING = (
    *_BLOCK,
    "megatron.core.recompute",
    "megatron.core.transformer.moe.moe_layer",
    "megatron.bridge.models.exaone.exaone45.modelling_exaone45.transformer_block",
    "megatron.bridge.models.qwen_vl.modelling_qwen3_vl.transformer_block",
)

_WRAPPED: tuple[tuple[str, tuple[str, ...], Callable[..., Any]], ...] = (
    ("get_fp8_context", _UTILS, _contexts.with_our_recipe),
    ("get_fp8_disabled_context", _UTILS, _contexts.in_16_bits),
    ("te_checkpoint", EXTENSION, _contexts.with_megatrons_checkpoint),
    ("TEGroupedMLP.__init__", ("megatron.core.transformer.moe.experts",), _modules.unpadded),
    ("TransformerBlock.__call__", _BLOCK, _modules.with_layers_that_can),
)

FP8 = Feature(
    "fp8",
    is_in_summary=True,
    patches=(
        *(Patch(*row, "watch", optional=True) for row in _WRAPPED),
        *(
            Patch("te_checkpoint", (home,), _contexts.from_extension, "add", optional=True)
            for home in _CHECKPOINTING
        ),
    ),
)
