"""Keeps the process in line with the settings: applies each patch as its module is imported."""

import contextlib
import functools
import itertools
import logging
import os
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator
from importlib.machinery import PathFinder
from types import ModuleType
from typing import Any

from . import install, lookup, owner, report, settings
from .patch import Patch, PatchError
from .process import PROCESS, STARTUP, USER
from .record import Feature, Record
from .release import megatron_release


def start(features: Iterable[Feature]) -> None:
    if not vars(settings.current):  # which it has once a start has succeeded
        PROCESS.features = [*features, Feature(USER, ())]  # last, so a user's patch wraps ours
        for feature in PROCESS.features:
            feature.on_first_run = _on_first_run
        _adopt(settings.from_environment(os.environ, named_features()))


def _on_first_run(record: Record) -> None:
    feature, patch = record.feature, record.patch
    if record.is_needed:  # another library may have come since our import
        owner.review(feature)
        record.ran = not feature.aside
    # One that stands apart in Megatron may run while Megatron is imported.
    if patch.fingerprints or (feature.swaps and not patch.apart):
        report.announce()


def named_features() -> list[Feature]:
    """Those that the settings switch."""
    return [feature for feature in PROCESS.features if feature.name not in (STARTUP, USER)]


def configure(**changes: Any) -> None:
    """Changes settings, over their `MEGA_ADAPT_<NAME>` variables. Call it alike on every rank.

    Args:
        disable: feature names or "all", as a list or separated by commas.
        cpu: whether Megatron runs on the CPU.
        verify: how many calls of each patch that computes to compare with stock.
        compare: how many of the job's steps to time with us, and as many with stock.
        head_memory_mib: the most logits that the output head holds at a time.
        activation_memory_mib: what recomputation may keep, or "auto" for what the GPU has free.
    """
    _adopt(settings.updated(settings.current, changes, named_features()))


def register_patch(target: str, wrapper: Callable[[Any], Any]) -> None:
    """Replaces `"module:qualname"` with `wrapper(original)`, now or once the module is imported."""
    module, _, name = (part.strip() for part in str(target).partition(":"))
    if not all(part.isidentifier() for part in f"{module}.{name}".split(".")):
        raise ValueError(f"A target looks like 'package.module:Class.method', not {target!r}.")
    if not callable(wrapper):
        raise TypeError(f"wrapper must be a function that takes the original, not {wrapper!r}.")
    same = [r.patch for r in PROCESS.records if r.patch.name == name and module in r.patch.homes]
    if any(getattr(patch.wrapper, "args", ()) == (wrapper,) for patch in same):
        return
    import wrapt  # noqa: F401  (now, since the target may be a module that it imports)

    # A target that we follow across releases is followed for the user too.
    homes = same[0].homes if same else (module,)
    user = PROCESS.features[-1]
    record = Record(user, Patch(name, homes, functools.partial(_without_record, wrapper)))
    user.records.append(record)
    user.switch(True)
    try:
        _advance()
    except PatchError:
        user.records.remove(record)
        raise


def _without_record(wrapper: Callable[[Any], Any], original: Any, _: Record) -> Any:
    return wrapper(original)


def _adopt(new: Any) -> None:
    """Takes the new settings, or raises and keeps the old."""
    wanted = {feature: settings.enables(new, feature) for feature in named_features()}
    if stuck := [feature.name for feature, on in wanted.items() if feature.is_set_up and not on]:
        raise PatchError(f"mega_adapt cannot turn {stuck[0]} off once it applies; restart instead.")
    before = {feature: feature.on for feature in PROCESS.features}
    # With everything disabled, not even the start-up check is installed.
    anything = any(on and not feature.opt_in for feature, on in wanted.items())
    for feature in PROCESS.features:
        feature.switch(wanted.get(feature, anything or feature.name == USER))
    try:
        _advance()
    except PatchError:
        for feature, on in before.items():
            feature.switch(on)
        raise
    settings.current = new
    for feature in PROCESS.features:
        if feature.on and feature.finder and feature.finder not in sys.meta_path:
            sys.meta_path.insert(sys.meta_path.index(PathFinder), feature.finder)
        for message in feature.quiets if feature.on else ():
            warnings.filterwarnings("ignore", message)


def _on_import(module: ModuleType) -> None:
    name = module.__name__
    PROCESS.hooked.discard(name)
    PROCESS.being_patched[name] = module = sys.modules.get(name, module)  # it may be an alias
    try:
        _advance(module)
    except BaseException:
        # wrapt drops a hook that fired, and a retried import would then succeed unpatched.
        for record in PROCESS.records:
            if record.home == name:
                record.home = record.installed = None
        del sys.modules[name]
        _hook([name])
        raise
    finally:
        del PROCESS.being_patched[name]


def _hook(module_names: Iterable[str]) -> None:
    import wrapt

    for name in module_names:
        if name not in sys.modules and name not in PROCESS.hooked:
            PROCESS.hooked.add(name)
            wrapt.register_post_import_hook(_on_import, name)


def _advance(just_imported: ModuleType | None = None) -> None:
    """Applies every patch that can apply now. If one of them does not fit, none is applied."""
    ready: list[tuple[Record, ModuleType, install.Verdict]] = []
    again = False
    for record in PROCESS.records:
        if record.feature.on and record.home is None:
            if any(_adds_target(other.patch, record.patch) for other, _, _ in ready):
                again = True  # it can be checked only once the name is there
                continue
            with _blamed_on(record):
                module = _find_home(record, just_imported)
                if module is not None:
                    late = module is not just_imported
                    ready.append((record, module, install.check(record, module, late)))
    # Claim them all first: a wrapper may import a module whose hook brings us back here.
    for record, module, _ in ready:
        record.home = module.__name__
    yielding = {record.feature for record, _, verdict in ready if verdict.taken}
    try:
        while ready:
            _apply(*ready[0])
            del ready[0]
    finally:
        for record, _, _ in ready:
            record.home = None
    for feature in yielding:
        owner.review(feature)
    if again:
        _advance(just_imported)


def _adds_target(adding: Patch, patch: Patch) -> bool:
    return adding.mode == "add" and adding.name == patch.name and adding.homes == patch.homes


def _apply(record: Record, module: ModuleType, verdict: install.Verdict) -> None:
    with _blamed_on(record):
        install.apply(record, module, verdict)
    if record.feature.setup and not record.feature.is_set_up:
        record.feature.is_set_up = True
        record.feature.setup()


def _find_home(record: Record, just_imported: ModuleType | None) -> ModuleType | None:
    """The imported module that has the target, or None while there is one to wait for."""
    patch = record.patch
    awaited = []
    for home in patch.homes:
        module = PROCESS.being_patched.get(home) or lookup.finished_module(home)
        if module is None:
            awaited.append(home)
        elif patch.mode == "add" or _has_target(module, record):
            return module
    awaited = [home for home in awaited if _may_yet_define(record, home)]
    for home in awaited:
        if home in sys.modules and home not in PROCESS.hooked:
            raise install.Unfit(
                f"{home} is half imported. Move `import mega_adapt` above every Megatron import"
            )
        # The packages too: that is when we learn that a module is gone.
        _hook(itertools.accumulate(home.split("."), "{}.{}".format))
    if not awaited and patch.fingerprints:
        raise install.Unfit(f"this version has none in {' or '.join(patch.homes)}")
    record.absent = not awaited
    if record.absent and not patch.optional:
        raise install.Unfit(f"it is not in {' or '.join(patch.homes)}")
    return None


def _has_target(module: ModuleType, record: Record) -> bool:
    """A class that we have added has no code for us to swap."""
    holder, _, _ = record.patch.name.rpartition(".")
    is_ours = bool(holder) and owner.is_own(lookup.attribute(module, holder), __name__)
    exists = lookup.attribute(module, record.patch.name) is not None
    return exists and not (is_ours and record.feature.swaps)


def _may_yet_define(record: Record, home: str) -> bool:
    """Asked early, since a module that a release left behind may never be imported."""
    if lookup.project(home) not in sys.modules:
        return True
    patch = record.patch
    if patch.mode == "add" or patch.fingerprints:
        return lookup.find_spec(home) is not None
    if record.feature.swaps or len(patch.homes) > 1:
        return lookup.source_defines(home, patch.name)
    return lookup.find_spec(home) is not None


def _blamed_on(record: Record) -> contextlib.AbstractContextManager[None]:
    return _leaving_alone(record) if record.patch.fingerprints else _refusing(record)


@contextlib.contextmanager
def _leaving_alone(record: Record) -> Iterator[None]:
    before, record.left_alone = record.left_alone, ""
    try:
        yield
    except Exception as error:  # whatever a framework holds, its import must go on
        record.left_alone = str(error)
        # A package may only share the framework's name, so the log waits for the target's module.
        if str(error) != before and any(home in sys.modules for home in record.patch.homes):
            logging.getLogger("mega_adapt").warning(
                "mega_adapt left %s alone: %s", record.target, error
            )


@contextlib.contextmanager
def _refusing(record: Record) -> Iterator[None]:
    try:
        yield
    except install.Unfit as unfit:
        name, record.failure = record.feature.name, str(unfit)
        if record.feature in named_features():
            record.failure += (
                f". To run without it, set MEGA_ADAPT_DISABLE={name} or call "
                f"mega_adapt.configure(disable={name!r}) before importing Megatron"
            )
            what = f"the feature {name!r} to {megatron_release()}: {record.patch.name}"
        else:
            what = f"the patch for {record.target}"
        record.failure = f"mega_adapt cannot apply {what}: {record.failure}."
        raise PatchError(record.failure) from unfit.__cause__
    record.failure = ""
