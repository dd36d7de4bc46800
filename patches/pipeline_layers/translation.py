"""Turns a split as the user gave it into a checked matrix, and that into Megatron's layout."""

import os
import sys
from collections.abc import Callable
from typing import Any

from ..._engine import Record, feature_named
from ...planner import balance, costs, reading, splits
from ...planner.splits import Split

SPLIT, NOOP = "pipeline_num_transformer_layers", "noop_layers"

# Megatron's other ways to split the layers, as a config or the arguments name them.
_CLASHING = (
    "num_layers_in_first_pipeline_stage",
    "num_layers_in_last_pipeline_stage",
    "decoder_first_pipeline_num_layers",
    "decoder_last_pipeline_num_layers",
    "account_for_embedding_in_pipeline_split",
    "account_for_loss_in_pipeline_split",
)


def take(record: Record) -> None:
    """Records that a patch acts. Stock would silently build another model, so none falls back."""
    if not record.takes():
        raise ValueError(
            f"{SPLIT} and {NOOP} need mega_adapt's pipeline_layers feature, which is disabled."
        )


def drop_left_over_split(options: Any) -> None:
    """For a framework that loads a model on one stage, and clears Megatron's layout alone."""
    split = getattr(options, SPLIT, None)
    translated = isinstance(split, list) and len(split) > 1 and isinstance(split[0], list)
    if not translated or options.pipeline_model_parallel_layout is not None:
        return
    if options.pipeline_model_parallel_size == 1:
        note = feature_named("pipeline_layers").record("TransformerConfig.__post_init__").note
        note(f"the split {split} was dropped, as the pipeline now has one stage")
        setattr(options, SPLIT, None)


def hybrid_refusal() -> ValueError:
    return ValueError(
        f"{SPLIT} and {NOOP} do not apply to a hybrid model. "
        "Its layer pattern lists the layers, with | between the pipeline stages."
    )


def layout_of(split: Split, mtp_layers: int | None) -> str:
    chunks = "|".join("t" * count for count in splits.in_order(split))
    return f"E{chunks}{'m' * (mtp_layers or 0)}L"


def checked_split(
    options: Any,
    chunks: tuple[str, int | None],
    shape: Callable[..., costs.Shape],
    spell: Callable[[str], str] = str,
    preferred_chunks: int = 1,
) -> Split:
    """The split that a config or the arguments ask for.

    `chunks` is the option that fixes their number, and its value. `spell` writes an option's name.
    """
    value, layers = getattr(options, SPLIT), options.num_layers
    ranks, (chunks_option, fixed_chunks) = options.pipeline_model_parallel_size, chunks
    if not layers or layers < 0 or ranks < 1:
        raise ValueError(f"{spell(SPLIT)} needs {spell('num_layers')} and a pipeline of 1 or more.")
    columns = fixed_chunks or preferred_chunks
    if not 0 < ranks * columns <= reading.MOST_ENTRIES:
        raise ValueError(
            f"{spell(SPLIT)} takes 1 to {reading.MOST_ENTRIES} chunks, "
            f"not {ranks} ranks of {columns}."
        )
    try:
        if (sizes := reading.read_auto(value)) is None:
            split = reading.read_split(value)
            columns = fixed_chunks or max(map(len, split), default=0) or columns
        else:
            split = balance.best_split(costs.predict(shape(**sizes)), ranks, columns)
        fault = splits.fault(split, layers, ranks) or _clash(options, split, spell)
        if not fault and len(split[0]) != columns:
            fault = (
                f"it has {len(split[0])} chunks to a rank, and {spell(chunks_option)} is {columns}"
            )
        if fault:
            raise ValueError(f"cannot use {splits.written(split)}: {fault}")
    except ValueError as error:
        working = splits.written(splits.even(layers, ranks, columns if ranks > 1 else 1))
        raise ValueError(
            f"{spell(SPLIT)}: {error}. For {layers} layers on {ranks} ranks, {working} would work."
        ) from None
    if sizes is not None and os.environ.get("RANK", "0") == "0":
        print(f"mega_adapt chose {spell(SPLIT)} {splits.written(split)}", file=sys.stderr)
    return split


def holds(layout: Any, split: Split, mtp_layers: int | None) -> bool:
    """Whether Megatron's layout, parsed or not, is this split's translation."""
    return str(layout) == layout_of(split, mtp_layers)


def _clash(options: Any, split: Split, spell: Callable[[str], str]) -> str | None:
    values = {name: getattr(options, name, None) for name in _CLASHING}
    layout = options.pipeline_model_parallel_layout
    if not holds(layout, split, options.mtp_num_layers):
        values["pipeline_model_parallel_layout"] = layout
    for name, value in values.items():
        if value is not None and value is not False:
            return f"{spell(name)} ({value}) splits the layers too, so unset one of them"
    return None
