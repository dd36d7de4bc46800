"""The split rank, and the encoder's and the decoder's relative position embedding groups."""

import datetime
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

HOME = "megatron.core.parallel_state"
USES = (
    "create_group",
    "default_position_embedding_ranks",
    "get_pipeline_model_parallel_group",
    "get_position_embedding_group",
    "is_initialized",
)

_UNSET: Any = object()


@dataclass
class _State:
    stored: Any = None  # what the getter returns
    fixed: int | None = None  # the split at initialisation, which alone decides the groups
    is_left_out: bool = False  # of the embedding groups, which the split's stage used to join
    made: dict[tuple[int, ...], Any] = field(default_factory=dict)  # by their global ranks


_state = _State()


def clear() -> None:
    global _state
    _state = _State()


def initialize(
    original: Callable[..., Any],
    keywords: dict[str, Any],
    split_rank: int,
    minutes: float | None,
    is_left_out: bool,
) -> Any:
    """Calls Megatron, then makes each group whose ranks no group of Megatron's can serve."""
    import torch.distributed as dist

    global _state
    megatron = sys.modules[HOME]
    choose = (
        keywords.get("get_position_embedding_ranks") or megatron.default_position_embedding_ranks
    )
    pipelines = {}

    # Megatron shows this callback every pipeline, in the same order on every rank.
    def recording(pipeline: list[int], *args: Any, **kwargs: Any) -> list[int]:
        chosen = choose(pipeline, *args, **kwargs)
        pipelines[tuple(pipeline)] = tuple(sorted(chosen))
        return chosen

    result = original(**{**keywords, "get_position_embedding_ranks": recording})
    state = _State(stored=split_rank, fixed=split_rank, is_left_out=is_left_out)
    # Every rank makes every group, in one order: all pass the same split, as they do the sizes.
    for pipeline, with_position_embedding in pipelines.items():
        for side in ("encoder", "decoder"):
            ranks = _share(side, pipeline, split_rank)
            if ranks not in ((), pipeline, with_position_embedding):
                group = megatron.create_group(
                    list(ranks),
                    timeout=None if minutes is None else datetime.timedelta(minutes=minutes),
                    group_desc=f"{side.upper()}_RELATIVE_POSITION_EMBEDDING_GROUP",
                )
                if dist.get_rank() in ranks:
                    state.made[ranks] = group
    _state = state
    return result


def refuse_a_lone_embedding(config: Any) -> None:
    """A decoder's copy of the encoder's embeddings would train on its own."""
    if not _state.is_left_out or getattr(config, "mtp_num_layers", None):  # MTP has its own ways
        return
    if sys.modules[HOME].get_pipeline_model_parallel_rank() == _state.fixed:
        raise ValueError(
            "The stage at the split rank builds an embedding, but Megatron no longer adds that "
            "stage to the embedding groups, so shared weights would drift apart. Pass "
            "get_embedding_ranks and get_position_embedding_ranks to initialize_model_parallel, "
            "with that stage if it shares those weights and without it otherwise."
        )


def get_pipeline_model_parallel_split_rank() -> Any:
    """The decoder's first pipeline stage, or None. Megatron's schedules do not read it."""
    return _state.stored


def set_pipeline_model_parallel_split_rank(
    rank: Any = _UNSET, *, pipeline_model_parallel_split_rank: Any = _UNSET
) -> None:
    """Stores any value, under Megatron's keyword or Apex's. The groups stay as they are."""
    if (rank is _UNSET) == (pipeline_model_parallel_split_rank is _UNSET):
        raise TypeError("set_pipeline_model_parallel_split_rank takes exactly one value.")
    _state.stored = pipeline_model_parallel_split_rank if rank is _UNSET else rank


def is_rank_in_encoder_relative_position_embedding_group() -> bool:
    """Whether this rank's stage is before the split or, with no split, the first."""
    return _is_member("encoder")


def is_rank_in_decoder_relative_position_embedding_group() -> bool:
    """Whether this rank's stage is at or after the split or, with no split, the first."""
    return _is_member("decoder")


def get_encoder_relative_position_embedding_group() -> Any:
    """The group of the encoder's stages in this rank's pipeline. Only its members may ask."""
    return _group("encoder")


def get_decoder_relative_position_embedding_group() -> Any:
    """The group of the decoder's stages in this rank's pipeline. Only its members may ask."""
    return _group("decoder")


def _share(side: str, pipeline: Sequence[int], split_rank: int | None) -> tuple[int, ...]:
    if split_rank is None:
        return tuple(pipeline[:1])
    return tuple(pipeline[:split_rank] if side == "encoder" else pipeline[split_rank:])


def _ranks_of(group: Any) -> tuple[int, ...]:
    import torch.distributed as dist

    return () if group is None else tuple(dist.get_process_group_ranks(group))


def _pipeline_group() -> Any:
    return sys.modules[HOME].get_pipeline_model_parallel_group(check_initialized=False)


def _is_member(side: str) -> bool:
    import torch.distributed as dist

    # From the group, since a script can override Megatron's pipeline rank and size.
    pipeline = _ranks_of(_pipeline_group())
    return bool(pipeline) and dist.get_rank() in _share(side, pipeline, _state.fixed)


def _group(side: str) -> Any:
    pipeline, name = _pipeline_group(), f"{side}_relative_position_embedding_group"
    # Apex's getters and Megatron's raise this type.
    if pipeline is None:
        raise AssertionError(f"The {name} is not initialized. Call initialize_model_parallel.")
    if not _is_member(side):
        raise AssertionError(
            f"The {name} is not initialized on this pipeline stage, which is not a member. "
            f"Ask is_rank_in_{name}() first."
        )
    ranks = _share(side, _ranks_of(pipeline), _state.fixed)
    for group in pipeline, sys.modules[HOME].get_position_embedding_group(check_initialized=False):
        if _ranks_of(group) == ranks:
            return group
    if _state.fixed is None and ranks not in _state.made:
        _state.made[ranks] = _group_of_this_rank()
    return _state.made[ranks]


def _group_of_this_rank() -> Any:
    """Needs no other rank. With no split, it is wanted only if position embeddings were moved."""
    from ...kernels.internals import making_a_group_alone

    with making_a_group_alone() as options:
        return sys.modules[HOME].create_group(
            **options, group_desc="RELATIVE_POSITION_EMBEDDING_GROUP"
        )
