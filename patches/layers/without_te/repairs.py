"""Places where a release uses Transformer Engine without asking whether it is there."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

from packaging.version import Version

from ...._engine import Record
from .presence import stands_in


def class_of_no_tensor(module: ModuleType, record: Record) -> type:
    """Latent attention asks whether a tensor is an instance of it."""
    return type(record.patch.name, (), {"__module__": module.__name__})


def nothing(module: ModuleType, record: Record) -> None:
    """0.16's router compares the name with None, and never defines it."""


def never_an_inference_layer(original: Callable[..., bool], record: Record) -> Callable[..., bool]:
    """MTP asks. If Megatron was imported before us, the classes that it asks about are mocks."""
    return lambda module: not stands_in(record) and original(module)


def without_fp8(original: Callable[..., None], record: Record) -> Callable[..., None]:
    """Up to 0.19, recomputing a norm or an activation asks Transformer Engine about fp8."""

    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        self.fp8 = self.fp8 and not stands_in(record)

    return __init__


def comparable_version(original: Callable[[], Any], record: Record) -> Callable[[], Any]:
    """Up to 0.17, a missing Transformer Engine has the version None, and comparing that raises."""
    return lambda: original() or (Version("0.0.0") if record.enabled else None)
