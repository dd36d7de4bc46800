"""The offloaded optimizer pickles its two Adams' classes into a checkpoint, in every release.

Nothing reads them. Yet that checkpoint does not load without Transformer Engine, nor where torch
unpickles only weights.
"""

import sys
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch

from ..._engine import Record
from .._megatron.overrides import overriding

_PACKAGE = "transformer_engine"
_HOME = f"{_PACKAGE}.pytorch.optimizers.fused_adam"


def as_torchs(original: Callable[..., Any], record: Record) -> Callable[..., Any]:
    def unpickling(*args: Any, **kwargs: Any) -> Any:
        if not record.enabled:
            return original(*args, **kwargs)
        adam, allowed = torch.optim.AdamW, torch.serialization.get_safe_globals()
        missing = dict.fromkeys((_PACKAGE, _HOME), SimpleNamespace(FusedAdam=adam))
        classes: Any = [
            each for each in (adam, (adam, f"{_HOME}.FusedAdam")) if each not in allowed
        ]
        with (
            overriding(sys.modules, **({} if sys.modules.get(_PACKAGE) else missing)),
            torch.serialization.safe_globals(classes),
        ):
            return original(*args, **kwargs)

    return unpickling
