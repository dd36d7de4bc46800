"""The layers of one forward pass get the same mask, so what is made from it is made once."""

import functools
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from ...kernels.internals import assert_on_device, version_of

T = TypeVar("T")
Once = Callable[..., Any]


class _Entry(NamedTuple):
    result: Any
    sources: set[int]  # the arguments' ids
    watching: list[weakref.ref[Tensor]]


_made: dict[tuple[Any, ...], _Entry] = {}
_latest = (0, False)


def in_layer(layer_number: int, interleaved: bool) -> Once:
    """Gives `once(function, *arguments)`, which is `function(*arguments)` or an earlier layer's."""
    global _latest
    # A graph has to hold all of its own work.
    if torch.compiler.is_compiling() or torch.cuda.is_current_stream_capturing():
        return _anew
    inference = torch.is_inference_mode_enabled()
    # Nothing outlives a pass, since a collective can refill a buffer and leave its version.
    another_chunk = interleaved and layer_number > _latest[0] + 1
    if layer_number <= _latest[0] or another_chunk or inference != _latest[1]:
        _forget()
    _latest = layer_number, inference
    return _once


def is_made(once: Once, function: Callable[..., Any], *arguments: Any) -> bool:
    """Whether `once` would give an earlier layer's result."""
    return once is _once and (function, *map(_identity, arguments)) in _made


def refuse_an_unseen_change(once: Once, tensor: Tensor, name: str) -> None:
    """Compares it with an earlier layer's copy, since some edits leave its version as it was."""
    if is_made(once, torch.clone, tensor):
        assert_on_device(
            (tensor == once(torch.clone, tensor)).all(),
            f"{name} changed between two layers through `.data` or a collective, and the layers "
            "share what they make of it. Pass a new tensor, or use copy_ on the tensor itself.",
        )
    elif once is _once and not tensor.is_inference():
        once(torch.clone, tensor)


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
        watching = [weakref.ref(t, functools.partial(_forget_all_of, id(t))) for t in tensors]
        entry = _made[key] = _Entry(function(*arguments), set(map(id, arguments)), watching)
    return entry.result


def _forget_all_of(source: int, *_: Any) -> None:
    """What was made from an object that has died, and what was made from that."""
    for key, entry in list(_made.items()):
        if source in entry.sources and key in _made:
            del _made[key]
            _forget_all_of(id(entry.result))


def _identity(argument: Any) -> Any:
    if not isinstance(argument, Tensor):
        return argument
    return id(argument), None if argument.is_inference() else version_of(argument)
