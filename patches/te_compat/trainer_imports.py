"""Lets the trainers' files that import Transformer Engine load without it.

Only such a file sees the package, through an `__import__` of its own, and `sys.modules` never holds
it. An import under `try` is a probe, and still fails.
"""

import ast
import builtins
import contextlib
import functools
import importlib.metadata
import importlib.util
import re
import sys
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import FrameType, ModuleType
from typing import Any

from ..._engine import feature_named
from ..._engine.lookup import package_of

_TRAINERS = "mcore_bridge.", "megatron.bridge.", "swift.megatron.", "verl."
_PACKAGES = "transformer_engine", "transformer_engine_torch"
_ASKS = re.compile(rb'(import|from) transformer_engine|version\("transformer-engine"\)')
_RELEASE = "2.21.0"  # whose modules our stand-ins follow
_FP8_SCOPES = "fp8_autocast", "fp8_model_init"


class Finder:
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if not name.startswith(_TRAINERS) or not feature_named("layers").on or _is_installed():
            return None
        spec: Any = PathFinder.find_spec(name, path, target)
        is_source = spec is not None and type(spec.loader) is SourceFileLoader
        if is_source and _ASKS.search(Path(spec.origin).read_bytes()):
            spec.loader = _Loader(name, spec.origin)
        return spec


@functools.cache
def _is_installed() -> bool:
    return importlib.util.find_spec(_PACKAGES[0]) is not None


class _Loader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        names = vars(module)
        names["__builtins__"] = vars(builtins) | {"__import__": _import}
        super().exec_module(module)
        if names.get("version") is importlib.metadata.version:
            names["version"] = _version


def _version(name: str) -> str:
    return _RELEASE if name == "transformer-engine" else importlib.metadata.version(name)


def _import(
    name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
) -> Any:
    is_asked = not level and package_of(name) in _PACKAGES
    if not is_asked or _is_a_probe(sys._getframe(1)):
        return builtins.__import__(name, globals, locals, fromlist, level)
    return _named(name if fromlist else package_of(name))


def _is_a_probe(caller: FrameType) -> bool:
    if caller.f_code.co_name == "can_enable_gradient_accumulation_fusion":  # Bridge's default
        return not feature_named("grad_buckets").on
    return caller.f_lineno in _lines_under_try(caller.f_code.co_filename)


@functools.cache
def _lines_under_try(path: str) -> set[int]:
    nodes = ast.walk(ast.parse(Path(path).read_bytes()))
    bodies = [node.body for node in nodes if isinstance(node, ast.Try) and node.handlers]
    return {n for body in bodies for n in range(body[0].lineno, (body[-1].end_lineno or 0) + 1)}


class _Absent(type):
    """A name in the package. It can be a base or an annotation, and has no instances."""

    _te_name: str

    def __getattr__(cls, name: str) -> Any:
        if name.startswith("__") or "_te_name" not in vars(cls):  # a trainer's subclass
            raise AttributeError(name)
        return _named(f"{cls._te_name}.{name}")

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        if cls.__name__ in _FP8_SCOPES and not args and kwargs == {"enabled": False}:
            return contextlib.nullcontext()
        raise _missing(cls)

    def __bool__(cls) -> bool:  # a flag of the package's, which we must not guess
        if "_te_name" in vars(cls):
            raise _missing(cls)
        return True


@functools.cache
def _named(path: str) -> _Absent:
    return _Absent(path.rpartition(".")[2], (), {"_te_name": path})


def _missing(name: _Absent) -> ImportError:
    return ImportError(
        f"The trainer uses {name._te_name}, which mega_adapt cannot stand in for. Turn off the "
        "option that needs it, or install Transformer Engine."
    )
