"""Turns an older call of `initialize_model_parallel` into today's. It changes no state."""

import inspect
from numbers import Integral
from typing import Any, NamedTuple

from . import backends

_TENSOR = "tensor_model_parallel_size"
_PIPELINE = "pipeline_model_parallel_size"
_VIRTUAL = "virtual_pipeline_model_parallel_size"
_BACKEND = "pipeline_model_parallel_comm_backend"
_SPLIT = "pipeline_model_parallel_split_rank"
_MINUTES = "distributed_timeout_minutes"
_EMBEDDINGS = ("get_embedding_ranks", "get_position_embedding_ranks")
_FP8, _MPI = "use_fp8_", "init_mpi_proc_group"

_TODAYS_ORDER = (_TENSOR, _PIPELINE, _VIRTUAL, _BACKEND)
_APEX_ORDER = (_TENSOR, _PIPELINE, _VIRTUAL, _SPLIT, _FP8, _MPI)
_SPELLINGS = {f"{name}_": name for name in _APEX_ORDER[:4]} | {"p2p_backend": _BACKEND}
_OLDER = frozenset({*_SPELLINGS, _SPLIT, _FP8, _MPI, "default_backend"})


class Call(NamedTuple):
    keywords: dict[str, Any]  # for Megatron
    split_rank: int | None
    minutes: float | None  # the groups' timeout
    mpi: bool
    is_left_out: bool  # whether the split's stage is missing from the embedding groups
    caveats: list[str]  # where the script may get something else than it used to


def check_signature(signature: inspect.Signature) -> None:
    parameters = signature.parameters
    if own := sorted(_OLDER & parameters.keys()):
        raise TypeError(f"it already has the parameter {', '.join(own)}")
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        return  # another library's wrapper, which hides the names
    needed = (*_TODAYS_ORDER, _MINUTES, *_EMBEDDINGS)
    if lacking := [name for name in needed if name not in parameters]:
        raise TypeError(f"it no longer has the parameter {', '.join(lacking)}")


def is_older(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    return not _OLDER.isdisjoint(kwargs) or _in_apex_order(args, kwargs)


def translate(signature: inspect.Signature, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
    caveats = []
    names = _positional_names(signature, args, kwargs)
    if names == _APEX_ORDER and args[4:5] == (True,):
        caveats.append(
            "the fifth positional argument is read as Apex's use_fp8_. "
            "If it means use_sharp, pass it by keyword"
        )
    keywords = _merged([*zip(names, args, strict=False), *kwargs.items()])

    _flag(_FP8, keywords.pop(_FP8, None))  # Megatron always makes the amax reduction group
    if mpi := _flag(_MPI, keywords.pop(_MPI, None)):
        backends.require_mpi()
    backends.require_default(keywords.pop("default_backend", None))
    if kwargs.get("p2p_backend") is not None:
        keywords[_BACKEND] = backends.for_pipeline(keywords[_BACKEND])

    stages = keywords.get(_PIPELINE, 1)
    split_rank = _split_rank(keywords.pop(_SPLIT, None), stages)
    if is_left_out := bool(split_rank and stages > 1 and not all(map(keywords.get, _EMBEDDINGS))):
        caveats.append(
            "the stage at the split rank no longer joins the embedding and position embedding "
            f"groups. If the decoder shares those weights, pass {' and '.join(_EMBEDDINGS)}"
        )
    usual = signature.parameters[_MINUTES].default if _MINUTES in signature.parameters else None
    return Call(keywords, split_rank, keywords.get(_MINUTES, usual), mpi, is_left_out, caveats)


def _is_integer(value: Any) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)


def _in_apex_order(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether the fourth positional argument is a split rank, and not a backend."""
    if len(args) < 4 or args[3] is not None:
        return len(args) >= 4 and _is_integer(args[3])
    # None could be either. Today's sixth argument is a size, and these keywords are Apex's alone.
    return (len(args) == 6 and isinstance(args[5], bool)) or (
        len(args) == 5 and not kwargs.keys().isdisjoint({_MPI, "default_backend", "p2p_backend"})
    )


def _positional_names(
    signature: inspect.Signature, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[str, ...]:
    if _in_apex_order(args, kwargs):
        if len(args) > len(_APEX_ORDER) or not all(isinstance(flag, bool) for flag in args[4:]):
            raise TypeError(
                f"initialize_model_parallel got {args[4:]!r} after the split rank. What those "
                "positions mean differs between Megatron releases, so pass them by keyword."
            )
        return _APEX_ORDER
    named = [p.name for p in signature.parameters.values() if p.kind is p.POSITIONAL_OR_KEYWORD]
    names = max(tuple(named), _TODAYS_ORDER, key=len)
    if len(args) > len(names):
        raise TypeError(
            f"initialize_model_parallel got {len(args)} positional arguments. "
            f"Pass those after the first {len(names)} by keyword."
        )
    return names


def _merged(given: list[tuple[str, Any]]) -> dict[str, Any]:
    """One value for each argument, under today's name. None gives way to another spelling."""
    values: dict[str, Any] = {}
    spelt: dict[str, str] = {}
    for spelling, value in given:
        name = _SPELLINGS.get(spelling, spelling)
        if name in (_BACKEND, "default_backend"):
            value = backends.cleaned(spelling, value)
        if values.get(name) is None:
            values[name], spelt[name] = value, spelling
        elif value is not None and value != values[name]:
            raise ValueError(
                f"initialize_model_parallel got {spelt[name]}={values[name]!r} and "
                f"{spelling}={value!r}, which are the same argument. Pass only one."
            )
    return values


def _flag(name: str, value: Any) -> bool:
    if value not in (None, False, True):
        raise TypeError(f"{name} must be True or False, not {value!r}.")
    return bool(value)


def _split_rank(value: Any, stages: int) -> int | None:
    if value is None:
        return None
    if not _is_integer(value):
        raise TypeError(f"{_SPLIT} must be an integer or None, not {value!r}.")
    # Apex takes any split on one stage, so that a script can be tried without a pipeline.
    if value < 0 or 1 < stages <= value:
        raise ValueError(
            f"{_SPLIT} is the decoder's first stage, so with {_PIPELINE}={stages} "
            f"it must be from 0 to {stages - 1}, not {value}."
        )
    return int(value)
