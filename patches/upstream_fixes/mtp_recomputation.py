"""In 0.18.2, a recomputed MTP layer is given a `padding_mask` that it has no parameter for."""

import inspect
from collections.abc import Callable
from typing import Any

from ..._engine import Record


def without_an_absent_mask(original: Callable[..., Any], record: Record) -> Callable[..., Any]:
    if not {"padding_mask", "kwargs"}.isdisjoint(inspect.signature(original).parameters):
        return original

    def _checkpointed_forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("padding_mask", True) is None and record.takes():
            del kwargs["padding_mask"]
        return original(self, *args, **kwargs)

    return _checkpointed_forward
