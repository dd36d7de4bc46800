"""Whether any of some namespaces has changed, by the count that CPython keeps in each (PEP 509)."""

import ctypes
import gc
import operator
from collections.abc import Iterable, Mapping
from types import MappingProxyType
from typing import Any

_VALUE = operator.attrgetter("value")


def _version_in(namespace: dict[str, Any]) -> ctypes.c_uint64:
    """It follows the object's header and the dict's size."""
    offset = object.__basicsize__ + ctypes.sizeof(ctypes.c_ssize_t)
    return ctypes.c_uint64.from_address(id(namespace) + offset)


def _are_counted() -> bool:
    """From Python 3.14 they are not."""
    probe: dict[str, Any] = {"name": None}
    version = _version_in(probe)
    before, probe["name"] = version.value, True
    return version.value != before


ARE_COUNTED = _are_counted()


class Versions:
    def __init__(self, namespaces: Iterable[Mapping[str, Any]]) -> None:
        dicts = (gc.get_referents(n)[0] if type(n) is MappingProxyType else n for n in namespaces)
        self._dicts: list[Any] = list({id(each): each for each in dicts}.values())  # kept alive
        self._are_known = ARE_COUNTED and all(type(each) is dict for each in self._dicts)
        self._versions = list(map(_version_in, self._dicts)) if self._are_known else []

    def now(self) -> object:
        """Two of these are equal only if no name was set or deleted between them."""
        return list(map(_VALUE, self._versions)) if self._are_known else object()
