"""Translates Megatron's loss calls into ours."""

import sys
import threading
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ...dispatch import note
from ...kernels.formula import Formula
from ...ops._cross_entropy import Overwrite, apply_formula, check_tensors, shard_of
from ...ops._memory import has_other_readers

_MODEL_PATCH = "losses/LanguageModule.compute_language_model_loss"
_BATCH_INVARIANCE = "megatron.core.transformer.custom_layers.batch_invariant_kernels"

# Megatron's own method stands between the model and the loss, and passes nothing extra along.
_caller = threading.local()


def telling_the_loss_its_model(original: Callable[..., Any]) -> Callable[..., Any]:
    def compute_language_model_loss(self: Any, **arguments: Any) -> Any:
        _caller.model = self
        try:
            return original(self, **arguments)
        finally:
            _caller.model = None

    return compute_language_model_loss


def needs_stock_arithmetic(logits: Tensor) -> str | None:
    if isinstance(logits, Tensor) and logits.dtype == torch.float64:
        return "the logits are float64"
    invariance = sys.modules.get(_BATCH_INVARIANCE)
    if invariance is not None and invariance.is_batch_invariant_mode_enabled():
        return "batch-invariant mode fixes the order of the sums"
    return None


def vocab_parallel_loss(
    vocab_parallel_logits: Tensor,
    target: Tensor,
    label_smoothing: float = 0.0,
    tp_group: dist.ProcessGroup | None = None,
) -> Tensor:
    logits = vocab_parallel_logits
    check_tensors(logits, target)
    if not 0 <= label_smoothing < 1:
        raise ValueError(f"label_smoothing must be at least 0 and below 1, not {label_smoothing}.")
    model, width = getattr(_caller, "model", None), logits.size(-1)
    if model is not None and width == getattr(model, "vocab_size", None):
        tp_group = None  # whole logits, as with parallel_output=False
    elif tp_group is None:
        from megatron.core import parallel_state

        tp_group = parallel_state.get_tensor_model_parallel_group()
    shard, shards = shard_of(tp_group)
    vocab_size = width * shards
    # Megatron spreads the smoothing over the other labels only; torch includes the true one.
    smoothing = label_smoothing * vocab_size / max(vocab_size - 1, 1) if label_smoothing else None
    formula = Formula(vocab_size, width * shard, None, smoothing, None, None, None)
    # Stock copies the labels too, so a script may refill their buffer before backward.
    target = target.clone(memory_format=torch.contiguous_format)
    return apply_formula(logits, target, formula, tp_group, _overwrite_rule(model))


def _overwrite_rule(model: torch.nn.Module | None) -> Overwrite:
    if model is None:
        return False
    if torch.compiler.is_compiling():
        note(_MODEL_PATCH, "the logits' memory is not reused under torch.compile")
        return False
    # A hook may have started a copy on another stream, which holds no reference that we can see.
    if _head_has_forward_hook(model):
        note(_MODEL_PATCH, "the logits' memory is not reused: the output layer has a forward hook")
        return False
    return _nobody_else_reads


def _head_has_forward_hook(model: torch.nn.Module) -> bool:
    t5_head = getattr(model, "lm_head", None)
    layers = getattr(model, "output_layer", None), t5_head, getattr(t5_head, "output_layer", None)
    hooked = any(getattr(layer, "_forward_hooks", None) for layer in layers)
    return hooked or bool(torch.nn.modules.module._global_forward_hooks)


def _nobody_else_reads(logits: Tensor) -> bool:
    if has_other_readers(logits):
        note(_MODEL_PATCH, "the logits' memory is not reused: other code still holds them")
        return False
    return True
