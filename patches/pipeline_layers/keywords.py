"""Lets TransformerConfig and its subclasses take our two keywords.

They are not dataclass fields. Megatron makes flags from its fields and writes them into every
checkpoint, which must load without us.
"""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any

from ..._engine import Record
from . import stored
from .translation import NOOP, SPLIT

_NAMES = (SPLIT, NOOP)


def taking_our_keywords(config_class: Any, record: Record) -> Any:
    for name in _NAMES:
        setattr(config_class, name, stored.NoopLayers() if name == NOOP else None)
        # `dataclasses.replace` carries an entry of no kind, and `fields` and `asdict` skip it.
        entry: Any = dataclasses.field(default=None, kw_only=True)
        entry.name, entry.type = name, Any
        for each in _family(config_class):
            each.__dataclass_fields__.setdefault(name, entry)

    # Each subclass gets an `__init__` of its own, after every hook on class creation has run.
    @functools.wraps(config_class.__init__)
    def __new__(cls: Any, *args: Any, **kwargs: Any) -> Any:
        if not kwargs.keys().isdisjoint(_NAMES) and "takes_ours" not in vars(cls.__init__):
            cls.__init__ = _storing_ours(cls.__init__, record)
        return super(config_class, cls).__new__(cls)

    config_class.__new__ = staticmethod(__new__)
    return config_class


def _family(ancestor: Any) -> list[Any]:
    return [ancestor, *(each for child in ancestor.__subclasses__() for each in _family(child))]


def _storing_ours(original: Callable[..., None], record: Record) -> Callable[..., None]:
    unknown = [name for name in _NAMES if name not in inspect.signature(original).parameters]

    @functools.wraps(original)
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        for name in unknown:
            clears = name in kwargs and stored.read(kwargs.get(stored.FIELD))
            if (value := kwargs.pop(name, None)) is not None or clears:
                record.note()
                setattr(self, name, value)
        original(self, *args, **kwargs)

    vars(__init__)["takes_ours"] = True
    return __init__
