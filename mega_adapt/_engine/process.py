"""All that the engine remembers about this process, besides `settings.current`."""

from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

from .record import Feature, Record


@dataclass(eq=False)
class Process:
    features: list[Feature] = field(default_factory=list)  # in the order of application
    hooked: set[str] = field(default_factory=set)  # the modules whose import we wait for
    # Modules whose hook is running. Python still calls them half imported.
    being_patched: dict[str, ModuleType] = field(default_factory=dict)
    announced: bool = False
    steps: int = 0  # of any optimizer
    bypass_answers: dict[tuple[Any, ...], Any] = field(default_factory=dict)  # by question
    watch: Any = None  # over the patches that ranks must have together
    lost_together: set[str] = field(default_factory=set)

    @property
    def records(self) -> list[Record]:
        return [record for feature in self.features for record in feature.records]


PROCESS = Process()
# Two entries of `features` that no setting names.
STARTUP, USER = "startup", "user"


def feature_named(name: str) -> Feature:
    """For code that a feature's table names, and so cannot import that table, or for another's."""
    return next(feature for feature in PROCESS.features if feature.name == name)
