"""Who else can reach the logits. That decides what backward reads, and what it may overwrite.

Stock works on an fp32 copy of 16-bit logits, so its callers may edit them before backward. We keep
a 16-bit copy too, unless the logits never leave Megatron's own code, which edits nothing.
"""

import sys
from typing import Any

import torch
from torch import Tensor

from ..._engine import feature_named
from ...kernels.internals import active_modes
from ...ops.loss.autograd import Overwrite, nobody_else_reads
from .._megatron import bypass, swift
from .._megatron.loss import MTP, is_observed

_RECORD = feature_named("losses").record("LanguageModule.compute_language_model_loss")


def called_by_megatron() -> bool:
    """Whether the nearest caller that is not ours is Megatron.

    MTP does not count, since it gets its logits from whatever its own caller hands it.
    """
    frame: Any = sys._getframe(1)
    while (module := frame.f_globals.get("__name__", "")).startswith(("mega_adapt.", MTP)):
        frame = frame.f_back
    return module.startswith("megatron.core.") or swift.only_hands_on_logits(frame)


def _stay_with_megatron(model: Any, layers: list[torch.nn.Module]) -> bool:
    if is_observed() or bypass.why_not(model, "_scale_logits") or _passes_a_mode():
        return False
    return not any(bypass.why_not(layer, "__call__", "forward") for layer in layers)


def _passes_a_mode() -> bool:
    """A mode of torch's sees each function's or operator's result."""
    return any(bypass.why_not_function(type(mode), "a mode") for mode in active_modes())


def _output_layers(model: Any) -> list[torch.nn.Module]:
    t5_head = getattr(model, "lm_head", None)
    layers = getattr(model, "output_layer", None), t5_head, getattr(t5_head, "output_layer", None)
    return [layer for layer in layers if isinstance(layer, torch.nn.Module)]


def plan(logits: Tensor, model: Any, from_megatron: bool) -> tuple[Overwrite, bool]:
    """Whether backward may overwrite what forward saves, and whether that is a copy."""
    if model is None:
        overwrite, reason = False, ""
    elif torch.compiler.is_compiling():
        overwrite, reason = False, "the model is under torch.compile"
    elif any(map(bypass.why_output_hooked, layers := _output_layers(model))):
        # It may have started a copy on another stream, which holds no reference that we can see.
        overwrite, reason = False, "the output layer has a hook"
    elif from_megatron and called_by_megatron() and _stay_with_megatron(model, layers):
        return _unless_held, False
    else:
        overwrite, reason = True, "they pass through code that is not Megatron's"

    with_copy = logits.dtype != torch.float32 and logits.requires_grad and torch.is_grad_enabled()
    if overwrite and not with_copy:
        return _unless_held, False
    if reason:
        _RECORD.note(f"the logits' memory is not reused: {reason}")
    return with_copy and nobody_else_reads, with_copy


def _unless_held(logits: Tensor) -> bool:
    if not (free := nobody_else_reads(logits)):
        _RECORD.note("the logits' memory is not reused: other code still holds them")
    return free
