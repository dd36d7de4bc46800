"""What `megatron.training` prepares at its start, and a pip install lacks."""

import importlib.util
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..._engine import Record
from .presence import stands_in


def unless_built(original: Callable[[], None], record: Record) -> Callable[[], None]:
    """The wheel has the dataset helpers built, and lacks the Makefile that Megatron would run."""
    makefile = Path(inspect.getfile(inspect.unwrap(original))).with_name("Makefile")

    def compile_helpers() -> None:
        built = importlib.util.find_spec("megatron.core.datasets.helpers_cpp")
        if makefile.exists() or not built:
            record.note("not needed: the dataset helpers are built from source", warn=False)
        elif record.takes():
            return
        original()

    return compile_helpers


def no_overlap(original: Callable[..., None], record: Record) -> Callable[..., None]:
    def _initialize_tp_communicators(*args: Any, **kwargs: Any) -> None:
        if not stands_in(record):
            return original(*args, **kwargs)
        record.note("--tp-comm-overlap is served by Megatron's usual collectives, with no overlap")

    return _initialize_tp_communicators
