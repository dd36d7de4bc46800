"""`mega_adapt.stock()`, which suspends the features that swap Megatron's code for ours."""

import contextlib
import threading
from collections.abc import Iterator


class _Stock:
    def __init__(self) -> None:
        self.blocks = 0  # how many are open
        self.lock = threading.Lock()


STOCK = _Stock()


@contextlib.contextmanager
def stock() -> Iterator[None]:
    """Runs Megatron's own code inside the block, in every thread and for every model."""
    with STOCK.lock:
        STOCK.blocks += 1
    try:
        yield
    finally:
        with STOCK.lock:
            STOCK.blocks -= 1
