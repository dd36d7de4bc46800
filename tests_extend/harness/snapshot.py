"""Remembers what some modules hold, so that whatever a test changes in them can be undone."""

import contextlib
import functools
import operator
import weakref
from types import FunctionType, ModuleType

_CACHE = type(functools.cache(abs))
# These depend only on source code, and would take each rank half a second in every test.
_KEPT_CACHES = {"_digest", "imported_packages", "_chains"}


class Snapshot:
    """Their globals, and all that those lead to: containers, closures, and their own classes and
    instances. Objects of other packages, such as tensors, are kept but not looked into.
    """

    def __init__(self, modules):
        self._names = {module.__name__ for module in modules}
        self._mappings, self._collections, self._cells, self._caches = [], [], [], []
        seen, waiting = set(), [vars(module) for module in modules]
        while waiting:
            value = waiting.pop()
            if id(value) not in seen:
                seen.add(id(value))
                waiting += self._remember(value)

    def _remember(self, value):
        """Returns what the value holds. It goes by `type`, since proxies answer `isinstance`."""
        kind = type(value)
        if issubclass(kind, dict):
            self._mappings.append((value, value, list(value), list(value.values())))
            return [item for key, item in value.items() if str(key) != "__builtins__"]
        if issubclass(kind, list | set):
            self._collections.append((value, list(value)))
            return value
        if issubclass(kind, tuple):
            return value
        if kind is weakref.WeakKeyDictionary:
            return [value.data]
        if kind is FunctionType:
            cells = []
            for cell in value.__closure__ or ():
                with contextlib.suppress(ValueError):  # an empty cell
                    cells.append((cell, cell.cell_contents))
            if value.__globals__.get("__name__") not in self._names:
                return []
            self._cells += cells
            return [contents for _, contents in cells]
        if kind is _CACHE and value.__module__ in self._names:
            self._caches += [] if value.__name__ in _KEPT_CACHES else [value]
        elif issubclass(kind, type) and value.__module__ in self._names:
            members = vars(value)
            self._mappings.append((value, members, list(members), list(members.values())))
            return members.values()
        elif kind.__module__ in self._names and not issubclass(kind, ModuleType | type):
            return [getattr(value, "__dict__", None)]
        return []

    def restore(self):
        for owner, mapping, keys, values in self._mappings:
            if not (_same(mapping.values(), values) and _same(mapping, keys)):
                refill = _refill_dict if owner is mapping else _refill_class
                refill(owner, dict(zip(keys, values, strict=True)))
        for collection, items in self._collections:
            if not _same(collection, items):
                collection.clear()
                (collection.extend if isinstance(collection, list) else collection.update)(items)
        for cell, contents in self._cells:
            cell.cell_contents = contents
        for cache in self._caches:
            cache.cache_clear()


def _same(now, before):
    return len(now) == len(before) and all(map(operator.is_, now, before))


def _refill_dict(mapping, before):
    # Never emptied: a destructor may run meanwhile, and need its module's globals.
    for key in mapping.keys() - before.keys():
        del mapping[key]
    mapping.update(before)


def _refill_class(cls, before):
    for name in vars(cls).keys() - before.keys():
        delattr(cls, name)
    for name, value in before.items():
        if name not in vars(cls) or vars(cls)[name] is not value:
            setattr(cls, name, value)
