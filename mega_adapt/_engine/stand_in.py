"""The function that stands in for a target, and picks ours or the original at each call."""

import functools
import inspect
from collections.abc import Callable
from types import ClassMethodDescriptorType, ModuleType
from typing import Any

from .patch import Patch
from .record import Record
from .stock import STOCK

_PLAIN = (bool, int, float, str)


def for_target(original: Any, record: Record) -> Any:
    """A plain function, as wrapt's proxies hide from torch.compile and cannot be pickled."""
    if isinstance(original, staticmethod | classmethod):
        return type(original)(for_target(original.__func__, record))
    if isinstance(original, ClassMethodDescriptorType):  # one in C, as `apply` is in torch 2.14
        return classmethod(_for_callable(original, record))
    return _for_callable(original, record)


def _for_callable(original: Any, record: Record) -> Any:
    replacement = record.patch.wrapper(original, record)
    if not callable(replacement):
        raise TypeError(f"the wrapper returned {replacement!r} in place of a function")
    if inspect.isclass(replacement):
        return replacement
    if record.patch.eager:
        replacement = _unless_compiling(replacement, original, record)
    watches, swaps = record.patch.mode == "watch", record.feature.swaps
    route = _router(record.patch, original) if record.patch.needs else None

    def patched(*args: Any, **kwargs: Any) -> Any:
        if route is None:
            return (replacement if watches or record.takes() else original)(*args, **kwargs)
        # `stock_when` is not asked about a call that goes to stock anyway.
        if watches or (record.enabled and not (swaps and STOCK.blocks)):
            arguments, reason = route(args, kwargs)
            if (watches and reason is None) or record.takes(reason):
                return replacement(**arguments)
        else:
            record.takes()
        return original(*args, **kwargs)

    bare = watches and route is None and replacement is not original
    updated = () if inspect.isclass(original) else ("__dict__",)
    return functools.update_wrapper(replacement if bare else patched, original, updated=updated)


def _unless_compiling(replacement: Any, original: Any, record: Record) -> Callable[..., Any]:
    from torch.compiler import is_compiling

    def eager(*args: Any, **kwargs: Any) -> Any:
        if is_compiling():
            record.note("not needed: torch.compile fuses this", warn=False)
            return original(*args, **kwargs)
        return replacement(*args, **kwargs)

    return eager


def for_new_name(module: ModuleType, record: Record) -> Any:
    """It has no original to go back to, so it works inside `stock()` and after `disable` too."""
    value = record.patch.wrapper(module, record)
    if not inspect.isfunction(value):
        return value

    @functools.wraps(value)
    def added(*args: Any, **kwargs: Any) -> Any:
        record.note()
        return value(*args, **kwargs)

    added.__module__ = module.__name__  # where pickle looks it up
    added.__name__ = added.__qualname__ = record.patch.name
    return added


def _router(patch: Patch, original: Callable[..., Any]) -> Callable[..., Any]:
    """Names a call's arguments, and gives the reason if the call must go to the original.

    Signature.bind would do it, but is slow and opaque to torch.compile.
    """
    parameters = inspect.signature(original).parameters.values()
    positional = tuple(p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD)
    defaults = {p.name: p.default for p in parameters if p.default is not p.empty}
    ours = tuple(p.name for p in parameters if p.name in patch.needs + patch.knows)
    stock_when = patch.stock_when

    def route(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[dict[str, Any], str | None]:
        # torch 2.8's compiler takes every zip for a strict one.
        given = dict(zip(positional[: len(args)], args[: len(positional)], strict=True))
        given.update(kwargs)
        if len(given) != len(args) + len(kwargs):
            return given, "the call has surplus or repeated arguments"
        for name, value in given.items():
            if name not in ours and not (name in defaults and _same(value, defaults[name])):
                return given, f"the call sets {name}, which we do not implement"
        arguments = {}
        for name in ours:
            if name not in given and name not in defaults:
                return given, f"the call lacks {name}"
            arguments[name] = given[name] if name in given else defaults[name]
        return arguments, None if stock_when is None else stock_when(**arguments)

    return route


def _same(value: Any, default: Any) -> bool:
    # Comparing anything else, such as a tensor, could sync with the GPU or differ between ranks.
    if isinstance(value, _PLAIN) and isinstance(default, _PLAIN):
        return value == default
    return value is default
