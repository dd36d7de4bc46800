"""Finds, from bytecode, each name that some code looks up on its way, and what that name holds.

It follows globals, a module's or a class's attributes, the methods of `self`, and those of objects
that the code makes. It does not follow what `self` or an argument holds: that is another object.
"""

import dis
import functools
import sys
from collections.abc import Callable, Collection, Iterator, Mapping
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

from .owner import written_in

Chain = tuple[str, ...]  # a.b.c
_SELF, _IMPORT, _CALLED, SET = "<self>", "<import>", "<called>", "<set>"
# Their methods are the machinery of every module and autograd function.
_BASES = "builtins", "torch._C", "torch.nn.modules.module", "torch.autograd.function"
_IMPLIED = "__init__", "__call__", "__enter__", "__exit__"
_AUTOGRAD = "apply", "forward", "backward"
_GETATTR = [[_CALLED, "getattr"]], [[_CALLED, "hasattr"]]

# A framework's wrappers that we have read, and what each passes its calls on to.
TRANSPARENT: dict[FunctionType, Any] = {}


class Binding(NamedTuple):
    holder: str  # the module or class, for messages
    module: str
    namespace: Mapping[str, Any]
    name: str
    value: Any  # None where the name is not bound, as in a class that inherits it


class Reach:
    """`enters` says, by a module's name, whether to go on into the functions written there."""

    def __init__(self, enters: Callable[[str], bool], stop_at: Collection[str] = ()) -> None:
        self._enters, self._stop_at = enters, stop_at
        self._entered: set[tuple[int, int]] = set()
        self.bindings: dict[tuple[int, str], Binding] = {}
        self.methods: set[str] = set()  # looked up on `self`, where an instance could shadow them
        self.of_self: set[tuple[type, Chain]] = set()  # all that is looked up there, or is SET

    def add_attribute(self, holder: type | ModuleType, name: str, deep: bool = True) -> Any:
        """Returns its value."""
        if name in self._stop_at:
            return None
        if not isinstance(holder, type):
            return self._add_global(vars(holder), name, deep)
        bases = [base for base in holder.__mro__ if base.__module__ not in _BASES]
        values = [vars(base)[name] for base in bases if name in vars(base)]
        if values or name in _AUTOGRAD:
            for base in bases:  # all of them, for the sake of `super()`
                self.bindings[id(base), name] = Binding(
                    base.__name__, base.__module__, vars(base), name, vars(base).get(name)
                )
        for value in values if deep else ():
            self.add_body(value, holder)
        return values[0] if values else None

    def add_method(self, cls: type, name: str, deep: bool = True) -> None:
        value = self.add_attribute(cls, name, deep)
        if callable(value) or isinstance(value, classmethod):
            self.methods.add(name)

    def add_body(self, value: Any, cls: type | None) -> None:
        """What a function looks up, but not the function itself. `cls` is that of its `self`."""
        for function in layers_of(value):
            if type(function) is not FunctionType or not self._enters(written_in(function)):
                continue
            if (id(function), id(cls)) not in self._entered:
                self._entered.add((id(function), id(cls)))
                for chain in _chains(function.__code__):
                    self._follow(chain, function, cls)

    def _follow(self, chain: Chain, function: FunctionType, cls: type | None) -> None:
        (first, *rest), namespace = chain, function.__globals__
        if first == _CALLED:
            made: Any = None if rest[0] in self._stop_at else namespace.get(rest[0])
            if issubclass(type(made), type) and self._enters(made.__module__):
                for name in *_IMPLIED, *function.__code__.co_names:
                    self.add_attribute(made, name)
            return
        if first == _SELF:
            if cls and rest:
                self.of_self.add((cls, tuple(rest)))
                self.add_method(cls, rest[0])
            return
        value: Any
        if first == _IMPORT:
            value = sys.modules.get(rest.pop(0))
        elif first in self._stop_at or first not in namespace:  # or it is one of Python's own
            return
        else:
            value = self._add_global(namespace, first, deep=True)
        for name in rest:
            # By `type`, since a proxy answers `isinstance` for what it wraps.
            if not issubclass(type(value), type | ModuleType):
                return
            holder, value = value, self.add_attribute(value, name)
            if name == "apply" and isinstance(holder, type):
                for method in _AUTOGRAD:
                    self.add_attribute(holder, method)
        if first == _IMPORT and issubclass(type(value), type) and self._enters(value.__module__):
            for name in _IMPLIED:  # it may be made under the local name, as a global one is
                self.add_attribute(value, name)

    def _add_global(self, namespace: dict[str, Any], name: str, deep: bool) -> Any:
        module, value = namespace.get("__name__", ""), namespace.get(name)
        self.bindings[id(namespace), name] = Binding(module, module, namespace, name, value)
        if deep and self._enters(module):
            self.add_body(value, None)
        return value


def layers_of(value: Any) -> Iterator[Any]:
    """A function, and then each one that it wraps. A decorator may have another author."""
    for _ in range(16):  # a proxy may lead to itself
        if type(value) in (staticmethod, classmethod, MethodType):
            value = value.__func__
        elif type(value) is property:
            value = value.fget
        elif type(value) is FunctionType:
            value = TRANSPARENT.get(value, value)
        if not callable(value):
            return
        yield value
        if issubclass(type(value), type):
            return
        value = getattr(value, "__wrapped__", None)


@functools.cache
def _chains(code: CodeType, self_name: str | None = None) -> tuple[Chain, ...]:
    """Each dotted name in the code that begins with a global, an import or `self`."""
    if self_name is None:
        self_name = code.co_varnames[0] if code.co_argcount else ""
    found: list[list[str]] = [[_SELF, code.co_name]] if "super" in code.co_names else []
    imported: dict[str, list[str]] = {}
    chain: list[str] = []
    module = ""
    for step in dis.get_instructions(code):
        # From Python 3.13, one instruction may load two locals.
        name = step.argval[-1] if "_FAST" in step.opname and type(step.argval) is tuple else None
        name = name or step.argval
        if step.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            chain.append(name)
        elif step.opname == "LOAD_CONST" and chain[:1] == [_SELF] and type(name) is str:
            chain += [name] if found[-2:-1] in _GETATTR else []
            chain = []
        elif step.opname == "STORE_ATTR" and chain == [_SELF]:
            chain += name, SET
            chain = []
        elif step.opname == "IMPORT_NAME":
            module, chain = name, []
        elif step.opname == "IMPORT_FROM":
            found.append(chain := [_IMPORT, module, name])
        elif step.opname.startswith("STORE_") and chain[:1] == [_IMPORT]:
            imported[name], chain = chain, []
        elif step.opname == "LOAD_GLOBAL":
            found.append(chain := [name])
            found += [[_CALLED, name]] if (step.arg or 0) & 1 else []
        elif "LOAD_FAST" in step.opname or step.opname == "LOAD_DEREF":
            chain = [_SELF] if name == self_name else imported.get(name, []).copy()
            found += [chain] if chain else []
        elif step.opname == "LOAD_SUPER_ATTR":
            found.append(chain := [_SELF, name])
        elif step.opname != "EXTENDED_ARG":
            chain = []
    inner = (each for each in code.co_consts if isinstance(each, CodeType))
    nested = [chain for each in inner for chain in _chains(each, self_name)]
    return tuple(dict.fromkeys([*map(tuple, found), *nested]))
