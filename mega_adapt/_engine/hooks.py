"""wrapt's post-import hooks, with wrapt itself loaded only when a hooked import begins.

Importing wrapt takes most of the 0.2 s that `import mega_adapt` is allowed.
"""

import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_deferred: dict[str, Callable[[ModuleType], None]] = {}


class _Tripwire:
    @staticmethod
    def find_spec(name: str, *_: Any, **__: Any) -> ModuleSpec | None:
        if name not in _deferred:
            return None
        hand_over()
        return importlib.util.find_spec(name)  # again, now through wrapt's finder


def when_imported(name: str, hook: Callable[[ModuleType], None]) -> None:
    _deferred[name] = hook
    if "wrapt" in sys.modules:
        hand_over()
    elif _Tripwire not in sys.meta_path:
        sys.meta_path.insert(0, _Tripwire)


def hand_over() -> None:
    import wrapt

    while _deferred:
        name, hook = _deferred.popitem()
        wrapt.register_post_import_hook(hook, name)
