"""Who owns a target: Megatron, we, or another library."""

import functools
import gc
import inspect
import logging
import sys
from collections.abc import Iterable
from types import BuiltinMethodType, FunctionType, MethodType
from typing import Any

from . import lookup
from .lookup import project
from .process import PROCESS, USER
from .record import Feature, Record

# Megatron decorates its own functions with theirs, such as torch.compile and no_grad.
_DECORATORS = ("torch", "functools", "contextlib")


def written_in(value: Any) -> str:
    """It goes by `type` and `__globals__`, since wrappers copy or forward everything else."""
    if type(value) is FunctionType:
        return value.__globals__.get("__name__", "")
    return (value if issubclass(type(value), type) else type(value)).__module__


def author(value: Any) -> str:
    """The module that a function or class was written in, looking through our own patches."""
    if type(value) is FunctionType and hasattr(value, "__wrapped__") and _is_our_patch(value):
        return author(value.__wrapped__)
    if type(value) is MethodType and author(value.__func__) == "torch.autograd.function":
        return author(value.__self__)  # an autograd function's `apply`
    if type(value) is BuiltinMethodType and inspect.isclass(value.__self__):
        return author(value.__self__)  # the same, where torch has it in C
    if type(value) in (MethodType, staticmethod, classmethod):
        return author(value.__func__)
    module = written_in(value)
    decorated = lookup.package_of(module) in _DECORATORS and hasattr(value, "__wrapped__")
    return author(value.__wrapped__) if decorated else module


def is_own(value: Any, home: str) -> bool:
    """Whether the project that has the module `home` wrote this."""
    return project(author(value)) == project(home)


def is_megatrons(value: Any) -> bool:
    return is_own(value, "megatron.core")


def displacements(records: Iterable[Record]) -> dict[Record, str]:
    """For each of these patches that should be in place and is not, what took its place."""
    ours = {id(record.installed) for record in PROCESS.records if record.installed is not None}
    namespaces_of, lost = functools.cache(lookup.loaded_namespaces), dict[Record, str]()
    for record in records:
        if (home := record.home) is None:
            continue
        name = record.name
        found = {home: lookup.attribute(sys.modules.get(home), name)}
        if record.patch.mode == "add" and record.patch.optional and record.installed is None:
            continue  # this install needs no addition
        # A library may replace only the copy that a caller imported. Lesser names have namesakes.
        if record.is_needed and "." not in name:
            for module, namespace in namespaces_of(lookup.package_of(home)).items():
                if name in namespace and project(module) == project(home):
                    found[module] = namespace[name]
        for module, value in found.items():
            # A package's attribute may be the module that is named after the function.
            if id(value) in ours or type(value) is type(sys):
                continue
            if record.installed is None or not calls(value, record.installed):
                where = "" if module == home else f" in {module}"
                lost.setdefault(record, f"{name}{where} was replaced by {author(value)}")
    return lost


def review(feature: Feature) -> None:
    """It steps aside if a target is no longer ours, and comes back once all of them are."""
    lost = displacements(record for record in feature.records if record.is_needed)
    aside = next((f"{how}, so the feature stepped aside" for how in lost.values()), "")
    if aside and aside != feature.aside and feature.on:
        logging.getLogger("mega_adapt").warning("mega_adapt, %s: %s", feature.name, aside)
    feature.aside = aside
    feature.switch(feature.on)


def calls(value: Any, ours: Any, depth: int = 4) -> bool:
    """Whether this is a wrapper whose code refers to our patch, as a profiler's does.

    Such a wrapper may be on one rank alone, which must not step aside without the others.
    """
    if value is ours or not depth:
        return value is ours
    if type(value) is FunctionType:  # its `__wrapped__` would not say whether it calls that
        held = gc.get_referents(*value.__closure__ or (), value.__defaults__, value.__kwdefaults__)
        held += map(value.__globals__.get, value.__code__.co_names)
    elif type(value) is MethodType:
        held = [value.__func__]
    elif type(value) in (functools.partial, functools.partialmethod):
        held = [value.func, *value.args]
    else:
        held = [getattr(value, "__wrapped__", None)] if callable(value) else []
    return any(calls(each, ours, depth - 1) for each in held)


def is_users_patch(value: Any) -> bool:
    """Whether `register_patch` made this function."""
    made = (r.installed for r in PROCESS.records if r.feature.name == USER)
    return any(value is getattr(each, "__func__", each) for each in made)


def _is_our_patch(value: Any) -> bool:
    return any(value is r.installed for r in PROCESS.records if r.feature.name != USER)
