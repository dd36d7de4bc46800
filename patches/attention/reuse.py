"""The layers of one forward pass get the same mask, so what is made from it is made once."""

import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from ...kernels.internals import version_of

T = TypeVar("T")
Once = Callable[..., Any]

# Each result, and weak references to its tensors. The death of one frees its id, and ends the pass.
_made: dict[tuple[Any, ...], tuple[Any, list[weakref.ref[Tensor]]]] = {}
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
        _forget()
    _latest = layer_number, inference
    return _once


def until_the_pass_ends(output: Tensor, is_last_layer: bool) -> None:
    """A mask as a bias is large. A pipeline's earlier stages learn of the end from backward."""
    if torch.compiler.is_compiling():
        return
    if is_last_layer:
        _forget()
    elif output.grad_fn is not None:
        output.grad_fn.register_prehook(_forget)


def _forget(*_: Any) -> None:
    _made.clear()


def _anew(function: Callable[..., T], *arguments: Any) -> T:
    return function(*arguments)


def _once(function: Callable[..., T], *arguments: Any) -> T:
    tensors = [each for each in arguments if isinstance(each, Tensor)]
    if any(map(Tensor.is_inference, tensors)):  # they have no version, so a refill would not show
        _forget()
        return function(*arguments)
    key = (function, *map(_identity, arguments))
    if (entry := _made.get(key)) is None:
        entry = _made[key] = function(*arguments), [weakref.ref(t, _forget) for t in tensors]
    return entry[0]


def _identity(argument: Any) -> Any:
    return (id(argument), version_of(argument)) if isinstance(argument, Tensor) else argument
