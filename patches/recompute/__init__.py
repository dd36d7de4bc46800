"""The `recompute` feature: a second forward pass that skips what it can afford to."""

from ..._engine import Feature, Patch, Setting, deferred_imports
from ..._engine.settings import mebibytes
from .._megatron.homes import CHECKPOINTS, EXTENSION

with deferred_imports(__name__):  # it imports torch
    from . import passes as _passes

_TAKES = "a number of MiB, such as 8192, or auto"


def _mebibytes_or_auto(word: str) -> float | str | None:
    return word if word == "auto" else mebibytes(word)


RECOMPUTE = Feature(
    "recompute",
    swaps=True,
    settings=(Setting("activation_memory_mib", None, _mebibytes_or_auto, _TAKES),),
    patches=(
        Patch(
            "checkpoint",
            CHECKPOINTS,
            _passes.with_tapes,
            mode="watch",
            apart=True,
            together=("tp", "cp", "tp_ep"),
            optional=True,
        ),
        Patch("te_checkpoint", EXTENSION, _passes.left_to_te, apart=True, optional=True),
    ),
)
