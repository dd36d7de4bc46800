"""The layers of one forward pass get the same mask, so what is made from it is made once."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from ...kernels.internals import version_of

T = TypeVar("T")
Once = Callable[..., Any]

_made: dict[tuple[Any, ...], tuple[Any, tuple[Any, ...]]] = {}
_latest = (0, False)


def in_layer(layer_number: int) -> Once:
    """Gives `once(function, *arguments)`, which is `function(*arguments)` or an earlier layer's."""
    global _latest
    # A graph has to hold all of its own work.
    if torch.compiler.is_compiling() or torch.cuda.is_current_stream_capturing():
        return _anew
    inference = torch.is_inference_mode_enabled()
    # Nothing outlives a pass, since a collective can refill a buffer and leave its version.
    if layer_number <= _latest[0] or inference != _latest[1]:
        _made.clear()
    _latest = layer_number, inference
    return _once


def _anew(function: Callable[..., T], *arguments: Any) -> T:
    return function(*arguments)


def _once(function: Callable[..., T], *arguments: Any) -> T:
    key = (function, *map(_identity, arguments))
    if (entry := _made.get(key)) is None:
        entry = _made[key] = function(*arguments), arguments  # which keeps their ids taken
    return entry[0]


def _identity(argument: Any) -> Any:
    if not isinstance(argument, Tensor):
        return argument
    return id(argument), 0 if argument.is_inference() else version_of(argument)
