"""The function that stands in for a target, and picks ours or the original at each call."""

import contextlib
import functools
import inspect
import logging
import threading
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

from . import report
from .patch import RECORDS, Patch, Record

_IN_STOCK_BLOCK = "called inside mega_adapt.stock()"
_PLAIN = (bool, int, float, str)


class _StockBlocks:
    open = 0
    lock = threading.Lock()


@contextlib.contextmanager
def stock() -> Iterator[None]:
    """Runs Megatron's own code inside the block, in every thread and for every model."""
    with _StockBlocks.lock:
        _StockBlocks.open += 1
    try:
        yield
    finally:
        with _StockBlocks.lock:
            _StockBlocks.open -= 1


def note(key: str, reason: str | None = None, warn: bool = True) -> bool:
    """Records that a patch ran, or the reason why it left something to stock."""
    record = RECORDS[key]
    if reason is None:
        if not record.ran and record.feature.swaps:
            report.announce()
        record.ran = True
    elif reason not in record.reasons:
        record.reasons.append(reason)
        if warn:
            logging.getLogger("mega_adapt").warning("mega_adapt, %s: %s", record.patch.name, reason)
    return True


# What torch.compiler.assume_constant_result sets, without importing torch. The compiler then
# calls `note` while it traces, and leaves it out of the graph.
note._dynamo_marked_constant = True  # type: ignore[attr-defined]


def takes(key: str, reason: str | None = None) -> bool:
    """Whether a patch that watches should act on this call. Records the answer."""
    if not RECORDS[key].enabled:
        return False
    if _StockBlocks.open and RECORDS[key].feature.swaps:
        note(key, _IN_STOCK_BLOCK, warn=False)
        return False
    note(key, reason and f"stock used: {reason}")
    return reason is None


def gate(key: str) -> Callable[[], bool]:
    """`takes`, at the least cost for a direct patch."""
    record = RECORDS[key]
    return lambda: (record.ran and record.enabled and not _StockBlocks.open) or takes(key)


def stand_in(record: Record, original: Callable[..., Any]) -> Callable[..., Any]:
    """A plain function, as wrapt's proxies hide from torch.compile and cannot be pickled."""
    key, swaps = record.key, record.feature.swaps
    replacement = record.patch.wrapper(original)
    if not callable(replacement):
        raise TypeError(f"the wrapper returned {replacement!r} in place of a function")
    if inspect.isclass(replacement):
        return replacement
    if record.patch.direct:
        return functools.wraps(original)(replacement)
    route = _router(record.patch, original) if record.patch.needs else None

    def watching(*args: Any, **kwargs: Any) -> Any:
        if route is None:
            return replacement(*args, **kwargs)
        arguments, reason = route(args, kwargs)
        if reason is None:
            return replacement(**arguments)
        note(key, reason)
        return original(*args, **kwargs)

    def patched(*args: Any, **kwargs: Any) -> Any:
        if not record.enabled:
            return original(*args, **kwargs)
        if swaps and _StockBlocks.open:
            note(key, _IN_STOCK_BLOCK, warn=False)
            return original(*args, **kwargs)
        if route is None:
            note(key)
            return replacement(*args, **kwargs)
        arguments, reason = route(args, kwargs)
        note(key, reason)
        return replacement(**arguments) if reason is None else original(*args, **kwargs)

    wraps = functools.wraps(original, updated=() if inspect.isclass(original) else ("__dict__",))
    return wraps(watching if record.patch.watches else patched)


def addition(record: Record, module: ModuleType) -> Any:
    """It has no original to go back to, so it works inside `stock()` and after `disable` too."""
    key, value = record.key, record.patch.wrapper(module)
    if not inspect.isfunction(value):
        return value

    @functools.wraps(value)
    def added(*args: Any, **kwargs: Any) -> Any:
        note(key)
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
            return given, "stock used: the call has surplus or repeated arguments"
        for name, value in given.items():
            if name not in ours and not (name in defaults and _same(value, defaults[name])):
                return given, f"stock used: the call sets {name}, which we do not implement"
        arguments = {}
        for name in ours:
            if name not in given and name not in defaults:
                return given, f"stock used: the call lacks {name}"
            arguments[name] = given[name] if name in given else defaults[name]
        reason = None if stock_when is None else stock_when(**arguments)
        return arguments, None if reason is None else f"stock used: {reason}"

    return route


def _same(value: Any, default: Any) -> bool:
    # Comparing anything else, such as a tensor, could sync with the GPU or differ between ranks.
    if isinstance(value, _PLAIN) and isinstance(default, _PLAIN):
        return value == default
    return value is default
