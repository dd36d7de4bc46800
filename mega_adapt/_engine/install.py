"""Checks one patch against its target, and puts it in place."""

import inspect
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

from . import dispatch, lookup, references
from .patch import Record


class Unfit(Exception):
    """Why a patch does not fit. The engine turns it into a PatchError."""


class Verdict(NamedTuple):
    taken: bool = False  # the user chose another library's version
    holders: str = ""  # what will go on calling the original


def check(record: Record, module: ModuleType, late: bool) -> Verdict:
    """Changes nothing. `late` means that other code has run since the module was imported."""
    import wrapt

    if record.patch.adds:
        return Verdict(taken=record.patch.name in vars(module))
    owner, _, original = wrapt.resolve_path(module, record.patch.name)
    if not callable(original) and not isinstance(original, classmethod):
        raise Unfit(f"it is a {type(original).__name__}, not a function, method or class")
    if late and record.feature.swaps and _is_foreign(original, module):
        return Verdict(taken=True)
    if record.patch.needs:
        parameters = inspect.signature(original).parameters
        if lacking := [name for name in record.patch.needs if name not in parameters]:
            raise Unfit(f"it no longer has the parameter {', '.join(lacking)}")
    if record.patch.reads:
        names = inspect.unwrap(original).__code__.co_names
        if unread := [name for name in record.patch.reads if name not in names]:
            raise Unfit(f"it no longer uses {', '.join(unread)}")
    if not late or record.feature.setup or _is_foreign(original, module):
        return Verdict()
    holders = " and ".join(references.unreachable_holders(original, owner))
    if holders and record.feature.swaps:
        raise Unfit(
            f"it was imported before the feature was on, and is held by {holders}, which would "
            "go on running stock. Move `import mega_adapt` above every Megatron import"
        )
    return Verdict(holders=holders)


def apply(record: Record, module: ModuleType, verdict: Verdict) -> None:
    import wrapt

    if verdict.taken:
        return
    if record.patch.adds:
        record.installed = vars(module)[record.patch.name] = dispatch.addition(record, module)
        return
    owner, _, original = wrapt.resolve_path(module, record.patch.name)
    try:
        record.installed = wrapt.wrap_object(module, record.patch.name, _replacement, (record,))
    except Exception as error:
        raise Unfit(f"its wrapper failed: {error}") from error
    # Patching `module:deepcopy` must not reach every other user of deepcopy.
    origin = lookup.package_of(getattr(original, "__module__", None))
    if owner is module and origin == lookup.package_of(module.__name__):
        references.rebind(original, record.installed)
    if verdict.holders:
        dispatch.note(record.key, f"the original is still held by {verdict.holders}")


def _replacement(original: Any, record: Record) -> Any:
    if isinstance(original, staticmethod | classmethod):
        return type(original)(dispatch.stand_in(record, original.__func__))
    return dispatch.stand_in(record, original)


def _is_foreign(function: Any, module: ModuleType) -> bool:
    # functools.wraps copies __module__, and wrapt's proxies forward everything but their type.
    if type(function) is not FunctionType:
        return True
    written_in = function.__globals__.get("__name__")
    if written_in == "torch._dynamo.eval_frame":  # Megatron compiles some of its own functions
        return _is_foreign(getattr(function, "__wrapped__", None), module)
    return lookup.package_of(written_in) != lookup.package_of(module.__name__)
