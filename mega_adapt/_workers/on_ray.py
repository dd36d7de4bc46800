"""Carries mega_adapt and its settings from a Ray driver to the workers, on any node."""

import logging
import os
import pkgutil
from collections.abc import Callable, Mapping
from typing import Any

from .._engine import settings

_DRIVER_HOOK, _WORKER_HOOK = "RAY_RUNTIME_ENV_HOOK", "worker_process_setup_hook"
_OUR_DRIVER_HOOK = "mega_adapt.ray_runtime_env"
_OUR_WORKER_HOOK = f"{__name__}.import_mega_adapt"


def ray_runtime_env(runtime_env: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """A copy of Ray's `runtime_env` whose workers import mega_adapt and get our variables."""
    result = dict(runtime_env or {})
    result["env_vars"] = {**settings.among(os.environ), **(result.get("env_vars") or {})}
    theirs = result.get(_WORKER_HOOK)
    result[_WORKER_HOOK] = _OUR_WORKER_HOOK if theirs in (None, _OUR_WORKER_HOOK) else _then(theirs)
    return result


def import_mega_adapt() -> None:
    """Ray has done so by the time that it calls this."""


def _then(theirs: str | Callable[[], object]) -> Callable[[], None]:
    """A job has one setup hook, so ours calls the user's."""

    def set_up_worker() -> None:
        import_mega_adapt()
        (pkgutil.resolve_name(theirs) if isinstance(theirs, str) else theirs)()

    return set_up_worker


def follow_verl_to_its_workers() -> None:
    """verl imports its plugins where their variable is set, which it is not on other nodes."""
    if "mega_adapt" not in os.environ.get("VERL_USE_EXTERNAL_MODULES", "").split(","):
        return
    if (hook := os.environ.setdefault(_DRIVER_HOOK, _OUR_DRIVER_HOOK)) != _OUR_DRIVER_HOOK:
        logging.getLogger("mega_adapt").warning(
            f"mega_adapt may not reach verl's workers, as {_DRIVER_HOOK} is already {hook}. Put "
            "VERL_USE_EXTERNAL_MODULES and your MEGA_ADAPT_ variables in the job's env_vars."
        )
