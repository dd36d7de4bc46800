"""When Megatron initialises: checks that the ranks agree, and says what is active.

It is always on, because a rank that disabled everything must still answer the others.
"""

from collections.abc import Callable
from typing import Any

from .._engine import report, settings
from .._engine.patch import RECORDS, Feature, Patch, PatchError
from ..version import __version__
from ._megatron.release import megatron_release


def _changed_numbers() -> dict[str, float]:
    now, usual = vars(settings.current), vars(settings.Settings())
    return {name: now[name] for name in ("verify", "head_memory_mib") if now[name] != usual[name]}


def _checked(original: Callable[..., Any]) -> Callable[..., Any]:
    def initialize_model_parallel(*args: Any, **kwargs: Any) -> Any:
        from .._engine.agreement import require_agreement

        enabled = [record for record in RECORDS.values() if record.enabled]
        for record in enabled:
            if record.failure:  # the script caught the error, and went on with what had loaded
                raise PatchError(record.failure)
        features = sorted({record.feature.name for record in enabled} - {"startup", "user"})
        require_agreement(
            f"mega_adapt {__version__} on {megatron_release()}, "
            f"with {', '.join(features) or 'every feature disabled'}"
            + "".join(f", {name}={value}" for name, value in _changed_numbers().items())
        )
        report.announce()
        return original(*args, **kwargs)

    return initialize_model_parallel


STARTUP = Feature(
    "startup",
    (
        Patch(
            "initialize_model_parallel", ("megatron.core.parallel_state",), _checked, optional=True
        ),
    ),
)
