"""Checks one patch against its target, and puts it in place."""

import inspect
from collections.abc import Sequence
from types import ClassMethodDescriptorType, ModuleType
from typing import Any, NamedTuple

from . import fingerprint, lookup, owner, references, stand_in
from .process import PROCESS, USER
from .record import Record


class Unfit(Exception):
    """Why a patch does not fit. The engine turns it into a PatchError."""


class Verdict(NamedTuple):
    late: bool  # other code has run since the module was imported
    taken: bool = False  # the user chose another library's version
    holders: str = ""  # what will go on calling the original
    attributes: Sequence[dict[str, Any]] = ()  # of objects that hold it, and are to be repointed


def check(record: Record, module: ModuleType, late: bool) -> Verdict:
    """Changes no target."""
    import wrapt

    if record.patch.mode == "add":
        held = vars(module).get(record.patch.name)
        return Verdict(late, taken=held is not None and not _is_mock(held))
    if record.feature.swaps and not record.patch.fingerprints:
        record.name = _where_written(module, record.patch.name)
    parent, _, original = wrapt.resolve_path(module, record.name)
    if not callable(original) and not isinstance(original, classmethod):
        raise Unfit(f"it is a {type(original).__name__}, not a function, method or class")
    in_framework = bool(record.patch.fingerprints)
    if in_framework and (reason := fingerprint.mismatch(record.patch, module.__name__)):
        raise Unfit(reason)
    name = record.patch.name.rpartition(".")[2]
    of_class = isinstance(original, classmethod | ClassMethodDescriptorType)
    held = getattr(parent, name) if of_class else original
    foreign = late and not owner.is_own(held, module.__name__)
    if foreign and record.feature.swaps:
        return Verdict(late, taken=True)
    if record.patch.needs:
        parameters = inspect.signature(original).parameters
        if lacking := [name for name in record.patch.needs if name not in parameters]:
            raise Unfit(f"it no longer has the parameter {', '.join(lacking)}")
    if record.patch.reads:
        code = inspect.unwrap(original).__code__
        names = code.co_names + code.co_varnames
        if unread := [name for name in record.patch.reads if name not in names]:
            raise Unfit(f"it no longer uses {', '.join(unread)}")
    if not late or foreign or record.feature.setup or inspect.isclass(original):
        return Verdict(late)
    inherited = in_framework and name not in vars(parent)  # its holders serve other classes
    PROCESS.bypass_answers.clear()  # they hold the original, and never call it
    # A model that was built before the user's patch gets it too.
    attributes = references.attributes_holding(original) if record.feature.name == USER else []
    found = [] if inherited else references.unreachable_holders(original, parent, attributes)
    holders = " and ".join(found)
    if holders and record.feature.swaps and not in_framework:
        raise Unfit(
            f"it was imported before the feature was on, and is held by {holders}, which would "
            "go on running stock. Move `import mega_adapt` above every Megatron import"
        )
    return Verdict(late, holders=holders, attributes=attributes)


def apply(record: Record, module: ModuleType, verdict: Verdict) -> None:
    import wrapt

    if verdict.taken:
        return
    name, package = record.name, lookup.package_of(module.__name__)
    if record.patch.mode == "add":
        held = vars(module).get(name)
        record.installed = vars(module)[name] = stand_in.for_new_name(module, record)
        if _is_mock(held):
            references.rebind(held, record.installed, None if verdict.late else package)
        return
    parent, _, original = wrapt.resolve_path(module, name)
    try:
        record.installed = wrapt.wrap_object(module, name, stand_in.for_target, (record,))
    except Exception as error:
        raise Unfit(f"its wrapper failed: {error}") from error
    # Patching `module:deepcopy` must not reach every other user of deepcopy.
    origin = lookup.package_of(getattr(original, "__module__", None))
    if parent is module and (origin == package or record.patch.fingerprints):
        references.rebind(original, record.installed, None if verdict.late else package)
    if parent is module and record.patch.fingerprints:  # an `apply` has torch's names
        record.installed.__module__, record.installed.__qualname__ = module.__name__, name
    references.repoint(original, record.installed, verdict.attributes)
    if verdict.holders:
        record.note(f"the original is still held by {verdict.holders}")


def _where_written(module: ModuleType, name: str) -> str:
    """A release may move a method to a base class in the same file, and ours goes there too."""
    holder, _, method = name.rpartition(".")
    bases: tuple[type, ...] = getattr(lookup.attribute(module, holder), "__mro__", ())
    for base in bases:
        is_here = base.__module__ == module.__name__ and vars(module).get(base.__name__) is base
        if is_here and method in vars(base):
            return f"{base.__name__}.{method}"
    return name


def _is_mock(value: object) -> bool:
    """What Megatron holds in place of a class whose base is in a package that is missing."""
    return type(value).__module__ == "unittest.mock"
