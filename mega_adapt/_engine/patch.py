"""How a patch and a setting are declared."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple


class PatchError(RuntimeError):
    """A patch cannot be applied safely."""

    __module__ = "mega_adapt"


@dataclass(frozen=True)
class Patch:
    name: str  # the target's qualified name inside its module
    homes: tuple[str, ...]  # the modules where the target has lived
    wrapper: Callable[..., Any]  # takes the original and a Record, returns the replacement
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
    eager: bool = False  # under torch.compile the original runs, for the compiler to fuse
    optional: bool = False  # an install may lack the target, or have the name that we would add
    apart: bool = False  # it leans on no other patch of its feature, and none on it
    # The groups, such as "tp", in which it makes collectives that the original does not.
    together: tuple[str, ...] = ()
    # For a target in a framework, outside Megatron: the versions of its code that we have read.
    # Any other is left alone, and nothing about such a patch is an error.
    fingerprints: tuple[str, ...] = ()
    calls: tuple[str, ...] = ()  # "module:name" of what else the replacement does the work of


class Setting(NamedTuple):
    name: str
    default: Any
    read: Callable[[str], Any]  # from a bare lower-case word; None if it is no such value
    takes: str  # completes "the setting takes ..."
