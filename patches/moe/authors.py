"""Whether the code that we would skip is the code that we know."""

import functools
import inspect
from collections.abc import Collection, Iterable
from typing import Any

from ..._engine.owner import author, is_megatrons
from ..layers import without_te


@functools.lru_cache(256, typed=True)  # wrapt's proxy equals the function that it wraps
def is_known(code: Any) -> bool:
    """Whether Megatron wrote this function or class, or it stands in for Transformer Engine's."""
    # A library's function may wear one of Megatron's decorators.
    return all(
        is_megatrons(each) or author(each).startswith(without_te.__name__)
        for each in (code, inspect.unwrap(code))
    )


def other_class(value: Any, names: Collection[str]) -> str | None:
    kind: Any = type(value)
    if kind.__name__ in names and is_known(kind):
        return None
    return f"we do not know the class {kind.__module__}.{kind.__name__}"


def replaced(owner: Any, names: Iterable[str]) -> str | None:
    """On the object, on its class or by a subclass. A release may lack some of the names."""
    for name in names:
        method = getattr(owner, name, None)
        if method is not None and not is_known(getattr(method, "__func__", method)):
            return f"{name} of {getattr(owner, '__name__', type(owner).__name__)} was replaced"
    return None
