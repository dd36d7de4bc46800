"""All that the engine remembers about this process, besides `settings.current`."""

import contextlib
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import ModuleType
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .patch import Feature
    from .record import Record


@dataclass(eq=False)
class Process:
    features: list["Feature"] = field(default_factory=list)  # in the order of application
    hooked: set[str] = field(default_factory=set)  # the modules whose import we wait for
    # Modules whose hook is running. Python still calls them half imported.
    being_patched: dict[str, ModuleType] = field(default_factory=dict)
    stock_blocks: int = 0  # how many are open
    lock: threading.Lock = field(default_factory=threading.Lock)
    announced: bool = False
    bypass_answers: dict[tuple[Any, ...], Any] = field(default_factory=dict)  # by question

    @property
    def records(self) -> list["Record"]:
        return [record for feature in self.features for record in feature.records]


PROCESS = Process()
# Two entries of `features` that no setting names.
STARTUP, USER = "startup", "user"


@contextlib.contextmanager
def stock() -> Iterator[None]:
    """Runs Megatron's own code inside the block, in every thread and for every model."""
    with PROCESS.lock:
        PROCESS.stock_blocks += 1
    try:
        yield
    finally:
        with PROCESS.lock:
            PROCESS.stock_blocks -= 1
