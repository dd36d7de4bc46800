"""For code that reads a module's weights, and never calls the module."""

import inspect
from collections.abc import Callable, Iterable
from typing import Any

from ..._engine.owner import is_megatrons
from ...kernels.internals import hooks_around

Waits = list[tuple[Any, Callable[..., Any]]]
_GATHER_HOOK = "DistributedDataParallel._make_forward_pre_hook.<locals>.hook"


def waits_of(modules: Iterable[Any]) -> Waits | None:
    """The hooks by which DDP waits for these modules' weights, or None if they have any other."""
    hooks = hooks_around(modules)
    for _, hook in hooks:
        if getattr(hook, "__qualname__", "") != _GATHER_HOOK or not _is_megatrons(hook):
            return None
    return hooks


def wait_for_weights(waits: Waits) -> None:
    """As calling the modules would: the distributed optimizer may still be gathering them."""
    for module, hook in waits:
        hook(module, ())


def _is_megatrons(hook: Any) -> bool:
    """Not cached: each module has a hook of its own, which holds the whole model."""
    return is_megatrons(hook) and is_megatrons(inspect.unwrap(hook))
