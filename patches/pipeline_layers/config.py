"""Checks our options on a TransformerConfig, and sets Megatron's own from them."""

import functools
from collections.abc import Callable
from typing import Any

from ..._engine import Record, feature_named
from ...planner.reading import read_noop_layers
from . import stored
from .sizes import shape_of_config
from .translation import NOOP, checked_split, drop_left_over_split, hybrid_refusal, layout_of, take

_POST_INIT = feature_named("pipeline_layers").record("TransformerConfig.__post_init__")


def translating(original: Callable[..., None], record: Record) -> Callable[..., None]:
    def __post_init__(self: Any) -> None:
        settle_split(self)
        field = getattr(self, stored.FIELD)
        original(self)
        if stored.read(field):  # which Megatron may have set to True
            setattr(self, stored.FIELD, field)
        settle_noop_layers(self)

    return __post_init__


def settle_split(config: Any) -> None:
    drop_left_over_split(config)
    if config.pipeline_num_transformer_layers is None:
        return
    _claim(config)
    chunks = "virtual_pipeline_model_parallel_size", config.virtual_pipeline_model_parallel_size
    split = checked_split(config, chunks, functools.partial(shape_of_config, config))
    config.pipeline_num_transformer_layers = split
    if config.pipeline_model_parallel_layout is None:
        config.pipeline_model_parallel_layout = layout_of(split, config.mtp_num_layers)


def settle_noop_layers(config: Any) -> None:
    before = stored.read(getattr(config, stored.FIELD))
    if config.noop_layers is None and not before:
        return
    if before and before[0] == config.noop_layers and before[1] != config.num_layers:
        raise ValueError(
            f"This config has {config.num_layers} layers, but was copied from one of {before[1]} "
            f"with {NOOP} {sorted(before[0])}. Set its {NOOP} to None, or to a list of its own."
        )
    config.noop_layers = set(read_noop_layers(config.noop_layers, config.num_layers)) or None
    stored.write(config)
    if config.noop_layers is None:
        return
    _claim(config)
    if clash := _needs_real_layers(config):
        raise ValueError(f"{NOOP} cannot be used with {clash}. Unset one of them.")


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
