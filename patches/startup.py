"""When Megatron initialises: checks that the ranks agree, and says what is active.

After the first steps, it says what ran. Once it is installed it always runs, as a rank that
disabled everything must answer the others.
"""

from collections.abc import Callable
from typing import Any

from .._engine import (
    Feature,
    Patch,
    PatchError,
    Record,
    fingerprint,
    lookup,
    owner,
    report,
    settings,
)
from .._engine.applying import named_features
from .._engine.process import PROCESS
from .._engine.release import versions
from .._engine.summary import print_summary
from ._megatron.remedies import remedy_for

_FIRST_STEPS = 3


def _set_up() -> str:
    """What every rank must have in common."""
    features = [feature for feature in named_features() if feature.on]
    names = [f"{each.name} (stepped aside)" if each.aside else each.name for each in features]
    now, usual = vars(settings.current), settings.declared(named_features())
    changed = [f"{name}={now[name]}" for name in usual if now[name] != usual[name].default]
    # Such a function is never patched, so its ranks cannot be asked when it is called.
    changed += [
        f"another version of {record.patch.name}"
        for feature in features
        for record in feature.records
        if record.patch.fingerprints
        and lookup.find_spec(lookup.project(record.patch.homes[0]))
        and fingerprint.mismatch(record.patch, record.patch.homes[0])
    ]
    return f"{versions()}, with {', '.join(sorted(names) + changed) or 'every feature disabled'}"


def _checked(original: Callable[..., Any], record: Record) -> Callable[..., Any]:
    def initialize_model_parallel(*args: Any, **kwargs: Any) -> Any:
        from .._engine.agreement import require_agreement

        for other in PROCESS.records:
            if other.feature.on and other.failure:  # the script caught the error, and went on
                raise PatchError(other.failure)
        for feature in named_features():
            owner.review(feature)
            feature.was_agreed = feature.on and not feature.aside  # or the next line raises
        report.announce(ranks=require_agreement(_set_up()))
        return original(*args, **kwargs)

    return initialize_model_parallel


def _watching(original: Callable[..., Any], record: Record) -> Callable[..., Any]:
    from torch.compiler import is_compiling

    from .._engine.together import require_together

    def __call__(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not is_compiling():
            require_together(self, vars(self).get("pg_collection"))
        return original(self, *args, **kwargs)

    return __call__


def _summarizing(original: Callable[..., Any], record: Record) -> Callable[..., Any]:
    def step(self: Any, *args: Any, **kwargs: Any) -> Any:
        result = original(self, *args, **kwargs)
        PROCESS.steps += 1
        if PROCESS.steps == _FIRST_STEPS:
            print_summary(_FIRST_STEPS, remedy_for)
        return result

    return step


STARTUP = Feature(
    "startup",
    (
        Patch(
            "initialize_model_parallel",
            ("megatron.core.parallel_state",),
            _checked,
            mode="watch",
            optional=True,
        ),
        Patch(
            "LanguageModule.__call__",
            ("megatron.core.models.common.language_module.language_module",),
            _watching,
            mode="watch",
            optional=True,
        ),
        Patch(
            "ChainedOptimizer.step",
            ("megatron.core.optimizer.optimizer",),
            _summarizing,
            mode="watch",
            optional=True,
        ),
    ),
)
