"""Builds a chunk's layers, and tells any rank's share of a split."""

import copy
from collections.abc import Callable
from typing import Any

from ..._engine import Record
from ...planner import reading, splits
from ...planner.splits import Split
from .config import settle_noop_layers
from .noop_layer import NoopLayer
from .translation import SPLIT, drop_left_over_split, holds, hybrid_refusal, take


def with_noop_layers(original: Callable[..., None], record: Record) -> Callable[..., None]:
    def _build_layers(self: Any) -> None:
        settle_noop_layers(self.config)  # a script may have set them on a finished config
        split, noop_layers = _split_of(self.config), getattr(self.config, "noop_layers", None)
        if split or noop_layers:
            take(record)
        if split:
            _require_its_chunks(split)
        if noop_layers:
            self.submodules = copy.copy(self.submodules)  # MTP takes its layer from the original
            self.submodules.layer_specs = _specs(self, noop_layers)
        original(self)

    return _build_layers


def _specs(block: Any, noop_layers: set[int]) -> list[Any]:
    from megatron.core.transformer.spec_utils import ModuleSpec
    from megatron.core.transformer.transformer_layer import get_transformer_layer_offset
    from megatron.core.utils import get_pg_rank

    rank, specs = get_pg_rank(block.pg_collection.pp), list(block.submodules.layer_specs)
    offset = get_transformer_layer_offset(block.config, block.vp_stage, rank)
    idle = [index for index in range(len(specs)) if offset + index in noop_layers]
    for index in idle:
        alone = len(idle) == len(specs) and index == idle[-1]
        specs[index] = ModuleSpec(NoopLayer, params={"offset": offset, "ends_idle_chunk": alone})
    return specs


def _require_its_chunks(split: Split) -> None:
    """Megatron's layout takes every chunk for the first unless parallel_state knows of them."""
    from megatron.core import parallel_state

    known, chunks = parallel_state.get_virtual_pipeline_model_parallel_world_size(), len(split[0])
    if (known or 1) != chunks:
        raise ValueError(
            f"{SPLIT} {splits.written(split)} has {chunks} chunks to a rank, and Megatron was "
            f"initialised with {known or 1}. Call initialize_model_parallel with "
            f"virtual_pipeline_model_parallel_size={chunks if chunks > 1 else None}."
        )


def _split_of(config: Any) -> Split | None:
    drop_left_over_split(config)
    value = getattr(config, SPLIT, None)
    if value is None:
        return None
    layout = config.pipeline_model_parallel_layout
    if layout is not None and reading.read_auto(value) is None:
        split = reading.read_split(value)
        fits = not splits.fault(split, config.num_layers, config.pipeline_model_parallel_size)
        if fits and holds(layout, split, config.mtp_num_layers):
            return split
    raise ValueError(
        f"{SPLIT} is {value!r}, but the config has {config.num_layers} layers in the layout "
        f"{layout}: one of them was changed after the config was made. Pass {SPLIT} to "
        "TransformerConfig(...), or set both it and pipeline_model_parallel_layout to None."
    )


def count_on_any_rank(original: Callable[..., int], record: Record) -> Callable[..., int]:
    return _on_any_rank(original, record, lambda split: split)


def offset_on_any_rank(original: Callable[..., int], record: Record) -> Callable[..., int]:
    return _on_any_rank(original, record, splits.offsets)


def _on_any_rank(
    original: Callable[..., int], record: Record, table: Callable[[Split], Split]
) -> Callable[..., int]:
    """With a layout, Megatron answers for the calling rank whatever `pp_rank` says."""

    def answer(config: Any, vp_stage: int | None, pp_rank: int | None) -> int:
        split = config.pipeline_model_parallel_layout and getattr(config, SPLIT, None)
        if pp_rank is None or not isinstance(split, list) or not isinstance(split[0], list):
            return original(config, vp_stage, pp_rank)
        if vp_stage is None and len(split[0]) > 1:
            raise ValueError(
                f"{record.patch.name} needs vp_stage, as each rank has {len(split[0])} chunks."
            )
        take(record)
        return table(split)[pp_rank][vp_stage or 0]

    return answer


def refusing_hybrids(original: Callable[..., None], record: Record) -> Callable[..., None]:
    def __init__(self: Any, config: Any, *args: Any, **kwargs: Any) -> None:
        if getattr(config, SPLIT, None) is not None or getattr(config, "noop_layers", None):
            raise hybrid_refusal()
        original(self, config, *args, **kwargs)

    return __init__
