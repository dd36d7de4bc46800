"""What is known about one patch in this process. Its wrapper is handed this record."""

import logging
import sys
import weakref
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from . import lookup, report
from .process import PROCESS

if TYPE_CHECKING:
    from .patch import Feature, Patch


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
    def __init__(self, feature: "Feature", patch: "Patch") -> None:
        self.feature, self.patch = feature, patch
        self.enabled = False
        self.home: str | None = None  # where the target was found
        self.installed: Any = None  # stays None if we yielded the target
        self.absent = False
        self.failure = ""
        self.left_alone = ""  # why a framework's target was not patched
        self.is_asked_about = False  # by the status command, which imports no framework
        self.ran = False
        self.reasons: list[str] = []
        self.findings = Findings()

        def note(reason: str | None = None, warn: bool = True) -> bool:
            """Records that the patch ran, or the reason why it left something to stock."""
            if reason is None and not self.ran:
                self._first_run()
            elif reason is not None and reason not in self.reasons:
                self.reasons.append(reason)
                if warn:
                    logging.getLogger("mega_adapt").warning(f"mega_adapt, {patch.name}: {reason}")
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
        """Whether it is for a framework that this process has not imported."""
        package = lookup.package_of(self.patch.homes[0])
        return bool(self.patch.fingerprints) and not (package in sys.modules or self.is_asked_about)

    def takes(self, reason: str | None = None) -> bool:
        """Whether to act on this call, given any reason not to. Records the answer."""
        if not self.enabled:
            return False
        if PROCESS.stock_blocks and self.feature.swaps:
            self.note("called inside mega_adapt.stock()", warn=False)
            return False
        self.note(reason and f"stock used: {reason}")
        return reason is None and self.enabled

    def _first_run(self) -> None:
        if self.is_needed:  # another library may have come since our import
            self.feature.review()
        self.ran = not (self.is_needed and self.feature.aside)
        # One that stands apart in Megatron may run while Megatron is imported.
        if self.patch.fingerprints or (self.feature.swaps and not self.patch.apart):
            report.announce()
