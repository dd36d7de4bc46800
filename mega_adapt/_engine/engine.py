"""Keeps the process in line with the settings: applies each patch as its module is imported."""

import contextlib
import itertools
import logging
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from types import ModuleType
from typing import Any

from ..patches import FEATURES, STARTUP
from ..patches._megatron.release import megatron_release
from . import hooks, install, lookup, settings
from .patch import RECORDS, Feature, Patch, PatchError, Record

_USER = Feature("user", ())
_NAMES = tuple(feature.name for feature in FEATURES)

_started = False
_hooked: set[str] = set()
_set_up: set[str] = set()


def start() -> None:
    global _started
    if _started:
        return
    for feature in (*FEATURES, STARTUP):
        for patch in feature.patches:
            key = f"{feature.name}/{patch.name}"
            RECORDS.setdefault(key, Record(key, feature, patch))
    _adopt(settings.from_environment(os.environ, _NAMES))
    _started = True


def configure(**changes: Any) -> None:
    """Changes settings, over their `MEGA_ADAPT_<NAME>` variables. Call it alike on every rank.

    Args:
        disable: feature names or "all", as a list or separated by commas.
        cpu: whether Megatron runs on the CPU.
        verify: how many calls of each loss, head and bucket patch to compare with stock.
        head_memory_mib: the most logits that the output head holds at a time.
    """
    _adopt(settings.current.updated(changes, _NAMES))


def register_patch(target: str, wrapper: Callable[[Any], Any]) -> None:
    """Replaces `"module:qualname"` with `wrapper(original)`, now or once the module is imported."""
    module, _, name = (part.strip() for part in str(target).partition(":"))
    if not all(part.isidentifier() for part in f"{module}.{name}".split(".")):
        raise ValueError(f"A target looks like 'package.module:Class.method', not {target!r}.")
    if not callable(wrapper):
        raise TypeError(f"wrapper must be a function that takes the original, not {wrapper!r}.")
    same = [r.patch for r in RECORDS.values() if r.patch.name == name and module in r.patch.homes]
    if any(patch.wrapper is wrapper for patch in same):
        return
    hooks.hand_over()  # the target may be a module that wrapt imports
    # A target that we follow across releases is followed for the user too.
    patch = Patch(name, same[0].homes if same else (module,), wrapper)
    key = f"user/{len(RECORDS)}"
    RECORDS[key] = Record(key, _USER, patch, enabled=True)
    try:
        _advance()
    except PatchError:
        del RECORDS[key]
        raise


def _adopt(new: settings.Settings) -> None:
    """Takes the new settings, or raises and keeps the old."""
    if stuck := [name for name in _set_up if not new.enables(name)]:
        raise PatchError(f"mega_adapt cannot turn {stuck[0]} off once it applies; restart instead.")
    before = {record: record.enabled for record in RECORDS.values()}
    for record in before:
        wanted = record.feature.name not in _NAMES or new.enables(record.feature.name)
        record.enabled = wanted and not record.aside
    try:
        _advance()
    except PatchError:
        for record, enabled in before.items():
            record.enabled = enabled
        raise
    settings.current = new


def _on_import(module: ModuleType) -> None:
    name = module.__name__
    _hooked.discard(name)
    try:
        _advance(module)
    except BaseException:
        # wrapt drops a hook that fired, and a retried import would then succeed unpatched.
        for record in RECORDS.values():
            if record.home == name:
                record.home = record.installed = None
        del sys.modules[name]
        _hook([name])
        raise


def _hook(module_names: Iterable[str]) -> None:
    for name in module_names:
        if name not in sys.modules and name not in _hooked:
            _hooked.add(name)
            hooks.when_imported(name, _on_import)


def _advance(just_imported: ModuleType | None = None) -> None:
    """Applies every patch that can apply now. If one of them does not fit, none is applied."""
    ready: list[tuple[Record, ModuleType, install.Verdict]] = []
    again = False
    for record in list(RECORDS.values()):
        if record.enabled and record.home is None:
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
    try:
        while ready:
            _apply(*ready[0])
            del ready[0]
    finally:
        for record, _, _ in ready:
            record.home = None
    if again:
        _advance(just_imported)


def _adds_target(adding: Patch, patch: Patch) -> bool:
    return adding.adds and adding.name == patch.name and adding.homes == patch.homes


def _apply(record: Record, module: ModuleType, verdict: install.Verdict) -> None:
    with _blamed_on(record):
        install.apply(record, module, verdict)
    if verdict.taken and record.feature.whole and not (record.patch.apart or record.patch.adds):
        _step_aside(record)
    if record.feature.setup and record.feature.name not in _set_up:
        _set_up.add(record.feature.name)
        record.feature.setup()


def _step_aside(taken: Record) -> None:
    if taken.aside:
        return
    reason = f"another library replaced {taken.patch.name} first, so the feature stepped aside"
    logging.getLogger("mega_adapt").warning("mega_adapt, %s: %s", taken.feature.name, reason)
    for record in RECORDS.values():
        if record.feature is taken.feature and not record.patch.apart:
            record.enabled, record.aside = False, reason


def _find_home(record: Record, just_imported: ModuleType | None) -> ModuleType | None:
    """The imported module that has the target, or None while there is one to wait for."""
    patch = record.patch
    awaited = []
    for home in patch.homes:
        fresh = just_imported is not None and just_imported.__name__ == home
        module = just_imported if fresh else lookup.finished_module(home)
        if module is None:
            awaited.append(home)
        elif patch.adds or lookup.attribute(module, patch.name) is not None:
            return module
    awaited = [home for home in awaited if _may_yet_define(record, home)]
    for home in awaited:
        if home in sys.modules and home not in _hooked:
            raise install.Unfit(
                f"{home} is half imported. Move `import mega_adapt` above every Megatron import"
            )
        # The packages too: that is when we learn that a module is gone.
        _hook(itertools.accumulate(home.split("."), "{}.{}".format))
    record.absent = not awaited
    if record.absent and not patch.optional:
        raise install.Unfit(f"it is not in {' or '.join(patch.homes)}")
    return None


def _may_yet_define(record: Record, home: str) -> bool:
    """Asked early, since a module that a release left behind may never be imported."""
    if lookup.package_of(home) not in sys.modules:
        return True
    if not record.patch.adds and (record.feature.swaps or len(record.patch.homes) > 1):
        return lookup.source_defines(home, record.patch.name)
    return lookup.find_spec(home) is not None


@contextlib.contextmanager
def _blamed_on(record: Record) -> Iterator[None]:
    try:
        yield
    except install.Unfit as unfit:
        name, record.failure = record.feature.name, str(unfit)
        if name in _NAMES:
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
