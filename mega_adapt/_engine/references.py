"""Finds the references to a function that were taken before we patched it."""

import gc
import inspect
from collections.abc import Iterable
from typing import Any

from .lookup import loaded_namespaces, package_of


def rebind(original: Any, replacement: Any, package: str | None) -> None:
    """Repoints every `from module import function`, under whatever name.

    In a module that was imported just now, only its own `package` can have taken one.
    """
    if package:
        namespaces = list(loaded_namespaces(package).values())
    else:  # notebooks and runpy keep globals outside sys.modules
        namespaces = [
            *loaded_namespaces().values(),
            *filter(_is_globals, gc.get_referrers(original)),
        ]
    repoint(original, replacement, namespaces)


def repoint(original: Any, replacement: Any, namespaces: Iterable[dict[str, Any]]) -> None:
    for namespace in namespaces:
        for name in _names_of(original, namespace):
            namespace[name] = replacement


def attributes_holding(original: Any) -> list[dict[str, Any]]:
    """Those of each object of the function's own package, such as a config, that was given it."""
    package, holders = package_of(getattr(original, "__module__", None)), gc.get_referrers(original)
    holders += gc.get_referrers(*(each for each in holders if type(each) is dict))
    objects = (each for each in holders if package in _packages_of(type(each)))
    found = (getattr(each, "__dict__", {}) for each in objects)
    return [each for each in found if _names_of(original, each)]


def _packages_of(cls: type) -> list[str]:
    return [package_of(str(base.__module__)) for base in cls.__mro__[:-1]]


def unreachable_holders(original: Any, owner: Any, repointed: list[dict[str, Any]]) -> list[str]:
    """Describes what would still hold `original` after `rebind` and patching its owner."""
    on_heap = _heap_holders(original, owner, repointed)
    if on_heap and gc.collect():  # slow, so only to rule out garbage
        on_heap = _heap_holders(original, owner, repointed)
    return sorted({*on_heap, *_stack_holders(original)})


def _names_of(original: Any, namespace: dict[str, Any]) -> list[str]:
    return [name for name, value in list(namespace.items()) if value is original]


def _is_globals(holder: Any) -> bool:
    return type(holder) is dict and "__builtins__" in holder and "__name__" in holder


def _heap_holders(original: Any, owner: Any, repointed: list[dict[str, Any]]) -> list[str]:
    # No closure here may mention `original`: its cell would be found as a holder.
    reachable = {id(namespace) for namespace in (*loaded_namespaces().values(), *repointed)}
    reachable.update(map(id, gc.get_referents(owner)))  # a class's own dictionary
    described = []
    for holder in gc.get_referrers(original):
        if id(holder) in reachable or _is_globals(holder) or inspect.isframe(holder):
            continue
        if type(holder) is dict:
            names = ", ".join(map(repr, _names_of(original, holder)))
            described.append(f"an attribute or entry named {names}" if names else "a dict's key")
        else:
            described.append(f"a {type(holder).__name__} object")
    return described


def _stack_holders(original: Any) -> list[str]:
    described = []
    frame = inspect.currentframe()
    while frame is not None:
        in_function = frame.f_code.co_flags & inspect.CO_NEWLOCALS
        if in_function and package_of(frame.f_globals.get("__name__")) != "mega_adapt":
            for name in _names_of(original, frame.f_locals):
                described.append(f"the variable {name!r} in {frame.f_code.co_name}()")
        frame = frame.f_back
    return described
