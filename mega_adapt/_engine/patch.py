"""What a patch and a feature are, and what is known about a patch in this process."""

import importlib
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any


class PatchError(RuntimeError):
    """A patch cannot be applied safely."""

    __module__ = "mega_adapt"


@dataclass(frozen=True)
class Patch:
    name: str  # the target's qualified name inside its module
    homes: tuple[str, ...]  # the modules where the target has lived
    wrapper: Callable[[Any], Any]  # takes the original, returns its replacement
    # With `needs`, the replacement gets these parameters by keyword, and those in `knows` that
    # the target has. A call that sets any other goes to the original.
    needs: tuple[str, ...] = ()
    knows: tuple[str, ...] = ()
    # Gets the same keywords. A reason that it returns sends the call to the original.
    stock_when: Callable[..., str | None] | None = None
    optional: bool = False  # the target may be missing from an install
    reads: tuple[str, ...] = ()  # the attributes and globals by which we steer the original
    # The replacement gets calls inside `stock()` and after `disable` too, to keep track of work
    # under way. It asks `dispatch.takes` before it changes anything.
    watches: bool = False
    # As `watches`, with no function of ours in between: for a target that takes microseconds.
    direct: bool = False
    # Megatron lacks this module-level name. The wrapper takes the module and returns its value.
    adds: bool = False
    apart: bool = False  # it leans on no other patch of a `whole` feature, and none on it


def lazy_wrappers(package: str) -> Callable[[str, str], Callable[[Any], Any]]:
    """Names a wrapper by its file and function. The file, which may import torch, loads on use."""
    return lambda file, name: (
        lambda original: getattr(importlib.import_module(f".{file}", package), name)(original)
    )


@dataclass(frozen=True)
class Feature:
    name: str
    patches: tuple[Patch, ...]
    # It puts our implementation in place of Megatron's. So `stock()` suspends it, it yields to
    # a library that replaced a target first, and it refuses to apply only in part.
    swaps: bool = False
    # Runs once, with the first patch. It cannot be undone, so the feature then stays on.
    setup: Callable[[], None] | None = None
    # Its patches lean on each other, so if another library has one target, all step aside.
    whole: bool = False

    def __post_init__(self) -> None:
        names = [patch.name for patch in self.patches]
        if twice := [name for name in names if names.count(name) > 1]:
            raise ValueError(f"The feature {self.name!r} has two patches named {twice[0]}.")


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


@dataclass(eq=False)
class Record:
    key: str
    feature: Feature
    patch: Patch
    enabled: bool = False
    home: str | None = None  # where the target was found
    installed: Any = None  # stays None if we yielded the target
    absent: bool = False
    aside: str = ""  # why it stepped aside for good, with the rest of its feature
    failure: str = ""
    ran: bool = False
    reasons: list[str] = field(default_factory=list)
    findings: Findings = field(default_factory=Findings)

    @property
    def target(self) -> str:
        return f"{self.home or self.patch.homes[0]}:{self.patch.name}"


# In the order of application, so a user's patch wraps ours.
RECORDS: dict[str, Record] = {}
