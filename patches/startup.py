"""When Megatron initialises: checks that the ranks agree, and says what is active.

It is always on, because a rank that disabled everything must still answer the others.
"""

from collections.abc import Callable
from typing import Any

from .. import report, verification
from ..patch import RECORDS, Feature, Patch, PatchError
from ..version import __version__
from .release import megatron_release


def _checked(original: Callable[..., Any]) -> Callable[..., Any]:
    def initialize_model_parallel(*args: Any, **kwargs: Any) -> Any:
        from ..agreement import require_agreement

        enabled = [record for record in RECORDS.values() if record.enabled]
        for record in enabled:
            if record.failure:  # the script caught the error, and went on with what had loaded
                raise PatchError(record.failure)
        features = sorted({record.feature.name for record in enabled} - {"startup", "user"})
        require_agreement(
            f"mega_adapt {__version__} on {megatron_release()}, "
            f"with {', '.join(features) or 'every feature disabled'}"
            + (f", verify={verification.first_calls}" if verification.first_calls else "")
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
