"""MTP is built like the model's last layer, also when that layer is on an earlier chunk.

Given an empty chunk, Megatron's core fails, and its builder takes an MoE layer even if the last
one is dense, which would make the model depend on the split.
"""

import copy
from collections.abc import Callable
from typing import Any

from ..._engine import Record
from .translation import SPLIT, take


def after_an_empty_chunk(original: Callable[..., Any], record: Record) -> Callable[..., Any]:
    def get_gpt_mtp_block_spec(
        config: Any, spec: Any, use_transformer_engine: bool, *args: Any, **kwargs: Any
    ) -> Any:
        if _is_our_empty_chunk(config, spec):
            take(record)
            spec = _with_last_layer(config, spec, use_transformer_engine)
        return original(config, spec, use_transformer_engine, *args, **kwargs)

    return get_gpt_mtp_block_spec


def after_an_empty_chunk_in_builder(
    original: Callable[..., Any], record: Record
) -> Callable[..., Any]:
    def mtp_block_spec(config: Any, transformer_layer_spec: Any, *args: Any, **kwargs: Any) -> Any:
        core, spec = config.transformer, transformer_layer_spec
        if _is_our_empty_chunk(core, spec):
            take(record)
            spec = _with_last_layer(core, spec, core.transformer_impl == "transformer_engine")
        return original(config, spec, *args, **kwargs)

    return mtp_block_spec


def _is_our_empty_chunk(config: Any, spec: Any) -> bool:
    ours = getattr(config, SPLIT, None) is not None and config.mtp_num_layers
    return bool(ours) and getattr(spec, "layer_specs", None) == []


def _with_last_layer(config: Any, chunk: Any, use_transformer_engine: bool) -> Any:
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_layer_specs

    if config.experimental_attention_variant is not None:
        raise ValueError(
            f"{SPLIT}: with MTP and an experimental attention variant, the last chunk needs a "
            "layer for MTP to be built like. Move one there."
        )
    layers = get_gpt_decoder_layer_specs(
        config, use_transformer_engine, config.normalization, getattr(config, "qk_l2_norm", False)
    )
    filled = copy.copy(chunk)
    filled.layer_specs = layers[-1:]
    return filled
