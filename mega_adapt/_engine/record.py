"""A feature, and what is known about each of its patches. A wrapper is handed its record."""

import collections
import logging
import sys
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from . import lookup
from .patch import Patch, Setting
from .stock import STOCK

STOCK_USED = "stock used"


class NotNeeded(str):
    """A reason to leave a call to stock that costs the user nothing, so it is no warning."""


@dataclass(eq=False)
class Findings:
    """What comparing a patch with stock has shown."""

    calls: weakref.WeakKeyDictionary[object, int] = field(default_factory=weakref.WeakKeyDictionary)
    largest: dict[str, float] = field(default_factory=dict)
    corrections: list[str] = field(default_factory=list)
    told: bool = False

    def summary(self) -> str:
        sizes = ", ".join(f"{what} within {size:.2g}" for what, size in self.largest.items())
        return "; ".join([sizes, *(f"corrected on purpose: {fault}" for fault in self.corrections)])


class Record:
    def __init__(self, feature: "Feature", patch: Patch) -> None:
        self.feature, self.patch = feature, patch
        self.enabled = False
        self.home: str | None = None  # where the target was found
        self.name = patch.name  # and its name there
        self.installed: Any = None  # stays None if we yielded the target
        self.absent = False
        self.failure = ""
        self.left_alone = ""  # why a framework's target was not patched
        self.is_asked_about = False  # by the status command, which imports no framework
        self.ran = False
        self.beyond_stock = ""  # why stock would fail, or be wrong, on a call that it has served
        self.reasons: list[str] = []
        self.findings = Findings()
        # By kind, the calls that were ours, and under each warned reason those that were not.
        self.tally: dict[tuple[str, str | None], int] = collections.defaultdict(int)

        def note(reason: str | None = None, warn: bool = True, kind: str = "") -> bool:
            """Records that the patch ran, or the reason why it left something to stock.

            `kind` begins the reason, for a part of the patch whose calls are counted apart.
            """
            if warn:
                self.tally[kind, reason] += 1
            if reason is None:
                if not (self.ran or kind):
                    self.ran = True
                    feature.on_first_run(self)
            elif (text := f"{kind}: {reason}" if kind else reason) not in self.reasons:
                self.reasons.append(text)
                if warn:
                    logging.getLogger("mega_adapt").warning(f"mega_adapt, {patch.name}: {text}")
            return True

        # What torch.compiler.assume_constant_result sets, without importing torch. The compiler
        # then calls `note` while it traces, and leaves it out of the graph. A method cannot be.
        note._dynamo_marked_constant = True  # type: ignore[attr-defined]
        self.note = note

    def __deepcopy__(self, _: object) -> "Record":
        return self  # a copied model is still served by the same patch

    @property
    def target(self) -> str:
        return f"{self.home or self.patch.homes[0]}:{self.patch.name}"

    @property
    def is_needed(self) -> bool:
        """Whether its feature is whole only with it."""
        return self.feature.swaps and not self.patch.apart and self.patch.mode != "add"

    @property
    def is_dormant(self) -> bool:
        """Whether it is for a framework that this process has not imported, or is not asked for."""
        if not (self.feature.on or self.feature.is_listed_when_off):
            return True
        package = lookup.project(self.patch.homes[0])
        return bool(self.patch.fingerprints) and not (package in sys.modules or self.is_asked_about)

    def takes(self, reason: str | None = None) -> bool:
        """Whether to act on this call, given any reason not to. Records the answer."""
        if not self.enabled:
            return False
        if STOCK.blocks and self.feature.swaps:
            self.note("called inside mega_adapt.stock()", warn=False)
            return False
        if isinstance(reason, NotNeeded):
            self.note(f"not needed: {reason}", warn=False)
        else:
            self.note(reason and f"{STOCK_USED}: {reason}")
        return reason is None and self.enabled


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
    is_listed_when_off: bool = True  # in the status
    is_in_summary: bool = False  # though it swaps nothing
    quiets: tuple[str, ...] = ()  # how Megatron's warnings begin, of a fallback that we serve
    finder: Any = None  # of modules; it goes ahead of Python's own once the feature is on

    records: list[Record] = field(init=False)
    on: bool = field(init=False, default=False)  # by the settings
    aside: str = field(init=False, default="")  # why it stepped aside
    was_agreed: bool = field(init=False, default=False)  # whole on all ranks at start-up
    is_set_up: bool = field(init=False, default=False)
    on_first_run: Callable[[Record], None] = field(init=False, default=lambda _: None)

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
