"""The `parallel_state` feature: the calls that scripts written for Apex or older Megatron make."""

import inspect
import sys
from collections.abc import Callable
from typing import Any

from ..._engine import Feature, Patch, Record
from . import backends, older_arguments, split_rank
from .split_rank import HOME


def _taking_older_calls(original: Callable[..., Any], record: Record) -> Callable[..., Any]:
    megatron = sys.modules[HOME]
    if lacking := [name for name in split_rank.USES if not hasattr(megatron, name)]:
        raise AttributeError(f"{HOME} no longer has {', '.join(lacking)}")
    signature = inspect.signature(original)
    older_arguments.check_signature(signature)

    def initialize_model_parallel(*args: Any, **kwargs: Any) -> Any:
        if not older_arguments.is_older(args, kwargs):
            return original(*args, **kwargs)
        call = older_arguments.translate(signature, args, kwargs)
        for caveat in call.caveats:
            record.note(caveat)
        if call.split_rank is None:
            result = original(**call.keywords)
        else:
            split = call.split_rank, call.minutes, call.is_left_out
            result = split_rank.initialize(original, call.keywords, *split)
        if call.mpi:
            backends.make_mpi_group()
        return result

    return initialize_model_parallel


def _clearing_the_split(original: Callable[..., Any], record: Record) -> Callable[..., Any]:
    def destroy_model_parallel(*args: Any, **kwargs: Any) -> Any:
        record.takes()  # for the status alone: what was set before `disable` must go too
        try:
            return original(*args, **kwargs)
        finally:
            if not sys.modules[HOME].is_initialized():  # Megatron may refuse to tear down
                split_rank.clear()

    return destroy_model_parallel


def _checking_the_stage(original: Callable[..., Any], record: Record) -> Callable[..., Any]:
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        if record.takes():
            split_rank.refuse_a_lone_embedding(kwargs.get("config"))
        original(self, *args, **kwargs)

    return __init__


def _adding(function: Callable[..., Any]) -> Patch:
    return Patch(function.__name__, (HOME,), lambda module, record: function, mode="add")


PARALLEL_STATE = Feature(
    "parallel_state",
    patches=(
        Patch("initialize_model_parallel", (HOME,), _taking_older_calls),
        Patch("destroy_model_parallel", (HOME,), _clearing_the_split, mode="watch"),
        Patch(
            "VocabParallelEmbedding.__init__",
            ("megatron.core.tensor_parallel.layers",),
            _checking_the_stage,
            mode="watch",
            optional=True,
        ),
        _adding(split_rank.get_pipeline_model_parallel_split_rank),
        _adding(split_rank.set_pipeline_model_parallel_split_rank),
        _adding(split_rank.is_rank_in_encoder_relative_position_embedding_group),
        _adding(split_rank.is_rank_in_decoder_relative_position_embedding_group),
        _adding(split_rank.get_encoder_relative_position_embedding_group),
        _adding(split_rank.get_decoder_relative_position_embedding_group),
    ),
)
