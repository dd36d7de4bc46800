"""How a patch and a feature are declared."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

from . import owner
from .record import Record
from .settings import Setting


class PatchError(RuntimeError):
    """A patch cannot be applied safely."""

    __module__ = "mega_adapt"


@dataclass(frozen=True)
class Patch:
    name: str  # the target's qualified name inside its module
    homes: tuple[str, ...]  # the modules where the target has lived
    wrapper: Callable[[Any, Record], Any]  # takes the original, returns its replacement
    # replace: the replacement is called while the feature is on, outside `stock()`.
    # watch:   it gets every call, and asks `record.takes()` before it changes anything.
    # add:     Megatron lacks or mocks this name. The wrapper gets the module and returns a value.
    mode: Literal["replace", "watch", "add"] = "replace"
    # With `needs`, the replacement gets these parameters by keyword, and those in `knows` that
    # the target has. A call that sets any other goes to the original.
    needs: tuple[str, ...] = ()
    knows: tuple[str, ...] = ()
    # Gets the same keywords. A reason that it returns sends the call to the original.
    stock_when: Callable[..., str | None] | None = None
    reads: tuple[str, ...] = ()  # names in the original's code that we rely on
    optional: bool = False  # an install may lack the target, or have the name that we would add
    apart: bool = False  # it leans on no other patch of its feature, and none on it
    # For a target in a framework, outside Megatron: the versions of its code that we have read.
    # Any other is left alone, and nothing about such a patch is an error.
    fingerprints: tuple[str, ...] = ()
    calls: tuple[str, ...] = ()  # "module:name" of what else the replacement does the work of


@dataclass(eq=False)
class Feature:
    name: str
    patches: tuple[Patch, ...]
    settings: tuple[Setting, ...] = ()
    # It puts our implementation in place of Megatron's. So `stock()` suspends it, and it steps
    # aside whole if another library has one of its targets.
    swaps: bool = False
    # It is off until the setting of its name is set, and `disable="all"` leaves it alone.
    opt_in: bool = False
    # Runs once, with the first patch. It cannot be undone, so the feature then stays on.
    setup: Callable[[], None] | None = None

    records: list[Record] = field(init=False)
    on: bool = field(init=False, default=False)  # by the settings
    aside: str = field(init=False, default="")  # why it stepped aside
    was_agreed: bool = field(init=False, default=False)  # whole on all ranks at start-up
    is_set_up: bool = field(init=False, default=False)

    def __post_init__(self) -> None:
        targets = [(patch.name, home) for patch in self.patches for home in patch.homes]
        if twice := [name for name, home in targets if targets.count((name, home)) > 1]:
            raise ValueError(f"The feature {self.name!r} has two patches named {twice[0]}.")
        self.records = [Record(self, patch) for patch in self.patches]

    def record(self, name: str) -> Record:
        return next(record for record in self.records if record.patch.name == name)

    def switch(self, on: bool) -> None:
        self.on = on
        for record in self.records:
            record.enabled = on and not (self.aside and record.is_needed)

    def review(self) -> None:
        """Steps aside if a target is no longer ours, and comes back once all of them are."""
        lost = owner.displacements(record for record in self.records if record.is_needed)
        aside = next((f"{how}, so the feature stepped aside" for how in lost.values()), "")
        if aside and aside != self.aside and self.on:
            logging.getLogger("mega_adapt").warning("mega_adapt, %s: %s", self.name, aside)
        self.aside = aside
        self.switch(self.on)
