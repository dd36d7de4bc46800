"""Looks at modules and their names without importing anything."""

import ast
import functools
import importlib.machinery
import importlib.util
import inspect
import sys
from pathlib import Path
from types import ModuleType
from typing import Any


def package_of(module_name: str | None) -> str:
    return (module_name or "").partition(".")[0]


def project(module: str) -> str:
    parts = module.split(".")
    # Megatron-Bridge and others share the namespace.
    shared = parts[0] == "megatron" and parts[1:2] not in (["core"], ["training"])
    return ".".join(parts[: 1 + shared])


def finished_module(name: str) -> ModuleType | None:
    """The module, unless it is not imported yet or its body is still running."""
    module = sys.modules.get(name)
    return None if getattr(getattr(module, "__spec__", None), "_initializing", False) else module


def attribute(module: ModuleType | None, qualified_name: str) -> Any:
    """The object as it is stored, or None. A module that only forwards a name does not have it."""
    found: Any = module
    for part in qualified_name.split("."):
        if found is None:  # which has an __init__ of its own
            break
        found = inspect.getattr_static(found, part, None)
    return found


def find_spec(name: str) -> importlib.machinery.ModuleSpec | None:
    """Like importlib.util.find_spec, which would import the parent packages."""
    parent, _, leaf = name.rpartition(".")
    if name in sys.modules:
        return getattr(sys.modules[name], "__spec__", None)
    if not parent or hasattr(sys.modules.get(parent), "__path__"):
        return importlib.util.find_spec(name)
    folders = getattr(find_spec(parent), "submodule_search_locations", None)
    return importlib.machinery.PathFinder.find_spec(leaf, list(folders)) if folders else None


@functools.cache
def source_defines(module_name: str, qualified_name: str) -> bool:
    """Whether the module's source has a `def` or `class` for the name's first part."""
    spec = find_spec(module_name)
    if spec is None or not hasattr(spec.loader, "get_code"):
        return False
    code = spec.loader.get_code(spec.name)  # type: ignore[union-attr]
    first = qualified_name.partition(".")[0]
    return any(inspect.iscode(item) and item.co_name == first for item in code.co_consts)


def loaded_namespaces(prefix: str = "") -> dict[str, dict[str, Any]]:
    """Each loaded module's globals. Plain attribute access would wake lazy modules."""
    return {
        name: object.__getattribute__(module, "__dict__")
        for name, module in list(sys.modules.items())
        if name.startswith(prefix) and issubclass(type(module), ModuleType)
    }


@functools.cache
def imported_packages(module_name: str) -> frozenset[str]:
    """The top-level packages that the module's source imports."""
    path = getattr(find_spec(module_name), "origin", None) or ""
    nodes = list(ast.walk(ast.parse(Path(path).read_bytes()))) if path.endswith(".py") else []
    names = [each.name for node in nodes if isinstance(node, ast.Import) for each in node.names]
    names += [n.module or "" for n in nodes if isinstance(n, ast.ImportFrom) and not n.level]
    return frozenset(map(package_of, names))
