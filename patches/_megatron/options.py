"""Whether a method that we rewrote has an option on that our version lacks.

The options are found in the installed release's bytecode, so one that a later release adds sends
its users to stock.
"""

import dataclasses
import functools
import operator
from collections.abc import Callable, Collection
from typing import Any

from ..._engine import lookup
from ..._engine.reach import SET, Reach
from . import bypass

_PLAIN = int, float, str, list, tuple, dict, set


def why_unserved(
    module: Any, served: frozenset[str], original: Any = None, but: tuple[str, ...] = ()
) -> str | None:
    """For a module that we never call, or else for its method `original`. It asks `bypass` too.

    Each attribute and config field that the code reads is `served`, or else must be off. The code
    is followed into the module's other methods, but for those that are `served` too.
    """
    if original is None:
        reason, original = bypass.why_not_modules([module], but), type(module).forward
    else:
        reason = bypass.why_not_body(original, module, but)
    return reason or _why_set(module, original, served)  # so only known code is ever read


def _why_set(instance: Any, function: Any, served: frozenset[str]) -> str | None:
    config = instance.config
    kinds: Any = type(instance), type(config)
    written, attributes, fields, defaults, read = _options(*kinds, function, served)
    if written:
        return f"this release keeps {written[0]} on a {type(instance).__name__}"
    for held in vars(instance), instance._modules:
        for name in attributes.intersection(held):
            if _is_on(held[name]):
                return f"{name} is set"
    if (values := read(config)) != defaults:
        for name, value, default in zip(fields, values, defaults, strict=True):
            if value != default and _is_on(value):
                return f"{name} is set"
    return None


def why_other_base(instance: Any, names: Collection[str]) -> str | None:
    """Megatron's own subclasses compute other things. `bypass` judges anyone else's."""
    base = _megatrons_base(instance.__class__)
    return None if base in names else f"we do not know the class {base}"


@functools.cache
def _megatrons_base(cls: type) -> str:
    own = (each for each in cls.__mro__ if lookup.project(each.__module__) == "megatron")
    return next(own, cls).__name__


def _is_on(value: Any) -> bool:
    return bool(value) if isinstance(value, _PLAIN) else value is not None


@functools.cache
def _options(
    cls: type, config: Any, function: Any, served: frozenset[str]
) -> tuple[list[str], frozenset[str], list[str], tuple[Any, ...], Callable[[Any], Any]]:
    reach = Reach(bypass.is_entered, served)
    reach.add_body(function, cls)
    chains = {chain for kind, chain in reach.of_self if kind is cls and chain[0] not in served}
    of_config = {chain[1] for chain in chains if chain[0] == "config" and chain[1:]} - served
    fields = [field for field in dataclasses.fields(config) if field.name in of_config]
    names = [field.name for field in fields]
    read = (
        operator.attrgetter(*names)
        if len(names) > 1
        else lambda c: tuple(getattr(c, n) for n in names)
    )
    return (
        sorted(chain[0] for chain in chains if chain[-1] == SET),
        frozenset(chain[0] for chain in chains) - {"config"},
        names,
        tuple(field.default for field in fields),
        read,
    )
