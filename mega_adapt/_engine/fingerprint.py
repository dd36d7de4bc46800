"""Tells whether a framework's code is what we have read, from its source and without running it.

A fingerprint covers the target, whatever it names in its own file, and the patch's `calls`.
Comments, docstrings, annotations, messages and layout do not count.
"""

import ast
import functools
import hashlib
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from . import lookup

if TYPE_CHECKING:
    from .patch import Patch

_DEFINITIONS = ast.FunctionDef, ast.ClassDef
_IGNORED_FIELDS = "annotation", "returns", "type_comment", "type_params", "kind", "msg", "ctx"


def mismatch(patch: "Patch", home: str) -> str:
    """Why we cannot stand in for this version of the target, if we cannot."""
    found = fingerprint(home, patch.name, patch.calls)
    if found in patch.fingerprints:
        return ""
    return f"its code ({found}) differs from the versions that we have checked"


@functools.cache
def fingerprint(home: str, name: str, calls: tuple[str, ...]) -> str:
    targets = [(home, name), *(call.split(":") for call in calls)]
    own = [each for each in targets if lookup.project(each[0]) == lookup.project(home)]
    paths = ((getattr(lookup.find_spec(module), "origin", None), name) for module, name in own)
    return _digest(tuple((Path(path).read_bytes() if path else b"", name) for path, name in paths))


@functools.cache
def _digest(targets: tuple[tuple[bytes, str], ...]) -> str:
    code = [_essence(node) for source, name in targets for node in _reached(source, name)]
    return hashlib.sha256(repr(code).encode()).hexdigest()[:8]


def _reached(source: bytes, name: str) -> list[ast.AST]:
    """The definition of the name, and the file's statements that it depends on."""
    statements = ast.parse(source).body
    first, _, method = name.partition(".")
    found: list[ast.AST] = [each for each in statements if first in _names_bound_by(each)]
    if method and found:  # an inherited one, such as `apply`, stands for the whole class
        members = getattr(found[-1], "body", [])
        found = [each for each in members if method in _names_bound_by(each)] or found
    for node in found:  # which grows
        used = {each.id for each in ast.walk(node) if isinstance(each, ast.Name)}
        found += [s for s in statements if s not in found and used & set(_names_bound_by(s))]
    return found


def _names_bound_by(node: ast.AST) -> Iterator[str]:
    if isinstance(node, _DEFINITIONS):
        yield node.name
    elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
        yield node.id
    else:
        for child in ast.iter_child_nodes(node):
            yield from _names_bound_by(child)


def _essence(node: Any) -> Any:
    """Like ast.dump, but the same in every Python."""
    if isinstance(node, list):
        return [_essence(each) for each in node if not _is_docstring(each)]
    if isinstance(node, ast.Raise | ast.JoinedStr):
        return type(node).__name__
    if not isinstance(node, ast.AST):
        return node
    fields = [value for name, value in ast.iter_fields(node) if name not in _IGNORED_FIELDS]
    return type(node).__name__, _essence(fields)


def _is_docstring(node: Any) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
