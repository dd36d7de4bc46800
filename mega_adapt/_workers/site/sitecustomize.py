"""Python runs this as it starts, since `python -m mega_adapt run` puts its folder on PYTHONPATH.

It imports mega_adapt just before the first package that we patch, so other processes pay nothing.
Any Python 3 may run it, hence the quoted annotations.
"""

import os
import sys

TYPE_CHECKING = False  # importing typing would take longer than all the rest
if TYPE_CHECKING:
    from typing import Any

PACKAGES = ("mcore_bridge", "megatron", "nemo_rl", "slime", "swift", "verl")
_OLDEST_PYTHON = (3, 11)


class _Finder:
    """It leaves the import to a loader, since a finder runs under the lock that all imports need,
    and also for code that only asks whether a package exists."""

    done = False

    def find_spec(self, name: str, path: "Any" = None, target: "Any" = None) -> "Any":
        patched = name in PACKAGES or (name == "torch" and os.environ.get("MEGA_ADAPT_CPU"))
        if not patched or _Finder.done or "mega_adapt" in sys.modules:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            spec: Any = (
                finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
            )
            if spec is not None:
                spec.loader = _Loader(spec.loader)
                return spec
        return None


class _Loader:
    def __init__(self, loader: "Any") -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> "Any":
        return getattr(self._loader, name)

    def create_module(self, spec: "Any") -> "Any":
        from importlib.util import find_spec

        if not _Finder.done:
            _import_mega_adapt(spec.name)
            _Finder.done = True
        # Found again, which puts the package's own loader inside the hooks that we have just added.
        vars(spec).update(vars(find_spec(spec.name)))
        self._loader = spec.loader  # None for a namespace package
        return self._loader and self._loader.create_module(spec)

    def exec_module(self, module: "Any") -> None:
        if self._loader:
            self._loader.exec_module(module)


def _import_mega_adapt(package: str) -> None:
    try:
        if sys.version_info < _OLDEST_PYTHON:
            raise ImportError("it needs Python {}.{}".format(*_OLDEST_PYTHON))
        from mega_adapt import status  # noqa: F401  (which a mere folder of that name lacks)
    except ImportError as error:
        sys.stderr.write(
            f"mega_adapt cannot be imported by {sys.executable} ({error}), so process "
            f"{os.getpid()} runs {package} unpatched. Install mega_adapt for that Python.\n"
        )


if __name__ == "sitecustomize":
    sys.meta_path.insert(0, _Finder())
    # Makes way for the file of this name that ours hides. If there is none, Python goes on quietly.
    sys.path[:] = [folder for folder in sys.path if folder != os.path.dirname(__file__)]
    del sys.modules[__name__]
    __import__(__name__)
