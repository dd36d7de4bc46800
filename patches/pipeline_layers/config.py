"""Checks our options on a TransformerConfig, and sets Megatron's own from them."""

import functools
from collections.abc import Callable
from typing import Any

from ..._engine import Record
from ...planner.reading import read_noop_layers
from . import PIPELINE_LAYERS
from .sizes import shape_of_config
from .translation import NOOP, checked_split, hybrid_refusal, layout_of, take

_POST_INIT = PIPELINE_LAYERS.record("TransformerConfig.__post_init__")


def translating(original: Callable[..., None], record: Record) -> Callable[..., None]:
    def __post_init__(self: Any) -> None:
        settle_split(self)
        original(self)
        settle_noop_layers(self)

    return __post_init__


def settle_split(config: Any) -> None:
    if config.pipeline_num_transformer_layers is None:
        return
    _claim(config)
    chunks = "virtual_pipeline_model_parallel_size", config.virtual_pipeline_model_parallel_size
    split = checked_split(config, chunks, functools.partial(shape_of_config, config))
    config.pipeline_num_transformer_layers = split
    if config.pipeline_model_parallel_layout is None:
        config.pipeline_model_parallel_layout = layout_of(split, config.mtp_num_layers)


def settle_noop_layers(config: Any) -> None:
    if config.noop_layers is None:
        return
    config.noop_layers = set(read_noop_layers(config.noop_layers, config.num_layers)) or None
    if config.noop_layers is None:
        return
    _claim(config)
    if clash := _needs_real_layers(config):
        raise ValueError(f"{NOOP} cannot be used with {clash}. Unset one of them.")
    # Otherwise all layers are stacked into one tensor, and a no-op layer would leave a hole.
    config.hetereogenous_dist_checkpoint = True


def _claim(config: Any) -> None:
    take(_POST_INIT)
    if config.is_hybrid_model:
        raise hybrid_refusal()


def _needs_real_layers(config: Any) -> str | None:
    """These reach into each layer's parts, or give work to a chunk's first and last layer."""
    for name in "overlap_moe_expert_parallel_comm", "inference_fuse_tp_communication":
        if getattr(config, name, False):
            return name
    if config.cuda_graph_impl == "local" and "full_iteration" not in str(config.cuda_graph_scope):
        return "cuda_graph_impl='local', which captures layer by layer"
    return None
