"""Changes what one call of Megatron's own code sees, so that we need no copy of that code."""

import contextlib
from collections.abc import Iterator
from typing import Any


@contextlib.contextmanager
def overriding(owner: Any, **values: Any) -> Iterator[None]:
    """Sets attributes of an object or module, or entries of a dict, inside the block."""
    entries = owner if isinstance(owner, dict) else vars(owner)
    before = {name: entries[name] for name in values if name in entries}
    entries.update(values)
    try:
        yield
    finally:
        for name in values.keys() - before.keys():
            del entries[name]
        entries.update(before)
