"""The modules that a model needs for fp8."""

import inspect
import weakref
from collections.abc import Callable
from typing import Any

from ..._engine import Record
from .._megatron import fp8
from .._megatron.modes import has_te
from .._megatron.overrides import overriding


def unpadded(original: Callable[..., None], record: Record) -> Callable[..., None]:
    """Megatron pads each expert's rows for Transformer Engine. Our casts pad themselves."""
    namespace = inspect.unwrap(original).__globals__

    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        config = inspect.signature(original).bind(self, *args, **kwargs).arguments["config"]
        if not config.fp8 or has_te() or not record.takes():
            return original(self, *args, **kwargs)
        with overriding(namespace, HAVE_TE=True, Fp8Padding=_Padding, Fp8Unpadding=_Unpadding):
            original(self, *args, **kwargs)

    return __init__


class _Padding:
    def __init__(self, num_gemms: int, align_size: int | None = None) -> None:
        pass

    def __call__(self, rows: Any, counts: Any) -> Any:
        return rows, counts


class _Unpadding(_Padding):
    def __call__(self, rows: Any, counts: Any) -> Any:
        return rows


def with_layers_that_can(original: Callable[..., Any], record: Record) -> Callable[..., Any]:
    """Megatron's local linear layers ignore fp8. A script may ask for it after building them."""
    checked = weakref.WeakSet[Any]()

    def __call__(self: Any, *args: Any, **kwargs: Any) -> Any:
        if self.config.fp8 and record.enabled and self not in checked:
            names = {type(each).__name__ for each in self.modules()}
            if "ColumnParallelLinear" in names and not any(map(fp8.can_run_in, self.modules())):
                raise ValueError(
                    "The config asks for fp8, but Megatron's local layer spec would run in 16 "
                    "bits. Use Transformer Engine's spec, which needs no install "
                    "(--transformer-impl transformer_engine), or leave out --fp8-format."
                )
            checked.add(self)
        return original(self, *args, **kwargs)

    return __call__
