"""Lets a feature's table name functions whose files import torch, without importing them yet."""

import contextlib
import importlib
import sys
from collections.abc import Callable, Iterator
from typing import Any


class _Deferred:
    def __init__(self, module: str) -> None:
        self._module = module

    def __getattr__(self, name: str) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            # torch.compile cannot trace an import.
            module = sys.modules.get(self._module) or importlib.import_module(self._module)
            return getattr(module, name)(*args, **kwargs)

        return call


@contextlib.contextmanager
def deferred_imports(package: str) -> Iterator[None]:
    """In the block, `from . import file as _file` loads the file when a function of it is called.

    Without the alias, the package's other files would get the stand-in in place of the module.
    """
    names = vars(sys.modules[package])
    names["__getattr__"] = lambda file: _Deferred(f"{package}.{file}")
    try:
        yield
    finally:
        del names["__getattr__"]
    if bare := [name for name in names if type(names[name]) is _Deferred and name[0] != "_"]:
        raise ImportError(f"{package} must import {bare[0]} as _{bare[0]}.")
