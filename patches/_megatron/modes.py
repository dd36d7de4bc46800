"""Megatron's modules, and the modes that a call may be in."""

import sys
from typing import Any

from torch.compiler import is_compiling

from ..._engine import Record


def megatron(name: str) -> Any:
    """A module that a layer's own has imported. When we patch, it may still be half imported."""
    return sys.modules[f"megatron.core.{name}"]


def has_te() -> bool:
    """An install that cannot be imported counts as none."""
    from megatron.core.extensions.transformer_engine import HAVE_TE

    return bool(HAVE_TE)


def is_traced(record: Record) -> bool:
    """Ask this first: what follows it need not be traceable."""
    return is_compiling() and record.note("not needed: torch.compile fuses this", warn=False)


def is_in_fp8_autocast() -> bool:
    """Transformer Engine's modules then quantise, or else gather the statistics for it."""
    fp8 = sys.modules.get("transformer_engine.pytorch.fp8")
    state = fp8 and fp8.FP8GlobalStateManager
    return bool(state and (state.is_fp8_enabled() or state.is_fp8_calibration()))


def is_batch_invariant() -> bool:
    kernels = sys.modules.get("megatron.core.transformer.custom_layers.batch_invariant_kernels")
    return kernels is not None and kernels.is_batch_invariant_mode_enabled()
