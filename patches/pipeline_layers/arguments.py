"""Our two flags among Megatron's arguments."""

import argparse
import copy
import functools
import warnings
from collections.abc import Callable, Mapping
from typing import Any

from ..._engine import Record
from ...planner.reading import read_noop_layers
from ...planner.splits import Split, written
from .config import settle_noop_layers
from .sizes import shape_of_args
from .translation import (
    NOOP,
    SPLIT,
    checked_split,
    drop_left_over_split,
    hybrid_refusal,
    layout_of,
    take,
)

_PER_CHUNK, _CHUNKS = (
    "num_layers_per_virtual_pipeline_stage",
    "num_virtual_stages_per_pipeline_rank",
)
_HYBRID = ("hybrid_layer_pattern", "hybrid_override_pattern", "is_hybrid_model")


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


class _Joined(argparse.Action):
    """The shell splits a value at its spaces if it comes from an unquoted variable."""

    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: Any = None) -> None:
        setattr(namespace, self.dest, " ".join(values))


def add_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("mega_adapt")
    group.add_argument(
        flag(SPLIT),
        nargs="+",
        action=_Joined,
        metavar="SPLIT",
        help="Layers per chunk, with a row per pipeline rank and a column per virtual chunk, as "
        "in [[0,1],[1,1]*2,[3,0]] or [7,8,8,7]; or auto, for the lightest slowest stage.",
    )
    group.add_argument(
        flag(NOOP),
        nargs="+",
        action=_Joined,
        metavar="LAYERS",
        help="Layers with no parameters and no compute, as in 0,7. They count from 0, and are "
        "included in --num-layers.",
    )


def adding(original: Callable[..., Any], record: Record) -> Callable[..., Any]:
    def add_megatron_arguments(*args: Any, **kwargs: Any) -> Any:
        parser = original(*args, **kwargs)
        add_flags(parser)
        return parser

    return add_megatron_arguments


def translating(original: Callable[..., Any], record: Record) -> Callable[..., Any]:
    def validate_args(args: Any, *rest: Any, **keywords: Any) -> Any:
        drop_left_over_split(args)
        given = _with_defaults(args, rest[0] if rest else keywords.get("defaults", {}))
        if given.pipeline_num_transformer_layers is None and given.noop_layers is None:
            return original(args, *rest, **keywords)
        take(record)
        if any(getattr(given, name, None) for name in _HYBRID):
            raise hybrid_refusal()
        noop_layers = set(read_noop_layers(given.noop_layers, given.num_layers)) or None
        hidden = {}
        if given.pipeline_num_transformer_layers is not None:
            args.pipeline_num_transformer_layers = split = split_of_args(given)
            args.pipeline_model_parallel_layout = layout_of(split, given.mtp_num_layers)
            # Megatron refuses these beside a layout, which now says the same.
            hidden = {name: getattr(given, name) for name in (_PER_CHUNK, _CHUNKS)}
        args.noop_layers = noop_layers
        vars(args).update(dict.fromkeys(hidden))
        try:
            return original(args, *rest, **keywords)
        finally:
            vars(args).update(hidden)

    return validate_args


def _with_defaults(args: Any, defaults: Mapping[str, Any]) -> Any:
    given = copy.copy(args)
    for name, value in {SPLIT: None, NOOP: None, "padded_vocab_size": None, **defaults}.items():
        if getattr(given, name, None) is None:
            setattr(given, name, value)
    return given


def chunks_implied(args: Any) -> int:
    per_round = (getattr(args, _PER_CHUNK) or 0) * args.pipeline_model_parallel_size
    return max(1, round((args.num_layers or 0) / per_round)) if per_round > 0 else 1


def split_of_args(args: Any) -> Split:
    chunks, implied = (_CHUNKS, getattr(args, _CHUNKS)), chunks_implied(args)
    split = checked_split(args, chunks, functools.partial(shape_of_args, args), flag, implied)
    if getattr(args, _PER_CHUNK) is not None and implied != len(split[0]):
        warnings.warn(
            f"{flag(_PER_CHUNK)} {getattr(args, _PER_CHUNK)} would give each rank {implied} "
            f"chunks. {flag(SPLIT)} {written(split)} decides, and gives it {len(split[0])}.",
            stacklevel=2,
        )
    return split


def passing_on(original: Callable[..., Any], record: Record) -> Callable[..., Any]:
    def core_transformer_config_from_args(args: Any, *rest: Any, **keywords: Any) -> Any:
        config = original(args, *rest, **keywords)
        for name in SPLIT, NOOP:
            if (value := getattr(args, name, None)) is not None:
                take(record)
                setattr(config, name, copy.deepcopy(value))
        settle_noop_layers(config)
        return config

    return core_transformer_config_from_args


def restoring_noop_layers(original: Callable[..., Any], record: Record) -> Callable[..., Any]:
    """They are part of the model, like the sizes that --use-checkpoint-args restores."""

    def load_args_from_checkpoint(args: Any, *rest: Any, **keywords: Any) -> Any:
        result = original(args, *rest, **keywords)
        saved = getattr(result[1], NOOP, None) if isinstance(result, tuple) else None
        if saved and getattr(args, NOOP, None) is None:
            take(record)
            args.noop_layers = saved
        return result

    return load_args_from_checkpoint
