"""Translates Megatron's loss calls into ours."""

import functools
import sys
import threading
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..._engine import Record, settings, verification
from ...kernels.loss.formula import Formula
from ...ops._device import lacks_kernels
from ...ops.loss.checks import check_tensors, shard_of
from ...ops.loss.cross_entropy import Overwrite, apply_formula
from ...ops.loss.memory import has_other_readers
from . import LOSSES, verifying

_MODEL_PATCH = LOSSES.record("LanguageModule.compute_language_model_loss")
_BATCH_INVARIANCE = "megatron.core.transformer.custom_layers.batch_invariant_kernels"

Loss = Callable[..., Tensor]

# Megatron's own method stands between the model and the loss, and passes nothing extra along.
_caller = threading.local()


def telling_the_loss_its_model(original: Callable[..., Any], record: Record) -> Callable[..., Any]:
    def compute_language_model_loss(self: Any, **arguments: Any) -> Any:
        _caller.model = self
        try:
            return original(self, **arguments)
        finally:
            _caller.model = None

    return compute_language_model_loss


def needs_stock_arithmetic(logits: Tensor) -> str | None:
    if not isinstance(logits, Tensor):  # our own check names the mistake
        return None
    if logits.dtype == torch.float64:
        return "the logits are float64"
    invariance = sys.modules.get(_BATCH_INVARIANCE)
    if invariance is not None and invariance.is_batch_invariant_mode_enabled():
        return "batch-invariant mode fixes the order of the sums"
    return lacks_kernels(logits)


def plain_loss(stock: Loss, record: Record) -> Loss:
    return _in_place_of(stock, record, fused=False)


def fused_loss(stock: Loss, record: Record) -> Loss:
    return _in_place_of(stock, record, fused=True)


def te_loss(stock: Loss, record: Record) -> Loss:
    ours = _in_place_of(stock, record, fused=False)
    return lambda logits, labels, **options: ours(logits, labels, **options)


def _in_place_of(stock: Loss, record: Record, fused: bool) -> Loss:
    def vocab_parallel_loss(
        vocab_parallel_logits: Tensor, target: Tensor, **options: Any
    ) -> Tensor:
        logits, model = vocab_parallel_logits, getattr(_caller, "model", None)
        check_tensors(logits, target)
        # As with parallel_output=False.
        whole = model is not None and logits.size(-1) == getattr(model, "vocab_size", None)
        group = None if whole else _group_in(options)
        formula = formula_of(logits.size(-1), group, options.get("label_smoothing", 0.0))
        # Stock copies the labels too, so a script may refill their buffer before backward.
        target = target.clone(memory_format=torch.contiguous_format)
        # Transformer Engine's loss is told that it may, and then always does.
        overwrite = options.get("overwrite_input") or _overwrite_rule(model)
        loss = apply_formula(logits, target, formula, group, overwrite)
        if settings.current.verify and verification.is_due(record, _group_in(options)):
            with_options = functools.partial(stock, **options)
            call = verifying.Call(record, with_options, formula, _group_in(options), fused)
            verifying.compare(call, logits, target, loss)
        return loss

    return vocab_parallel_loss


def _group_in(options: dict[str, Any]) -> dist.ProcessGroup:
    return tensor_parallel_group(options.get("tp_group"))


def tensor_parallel_group(given: dist.ProcessGroup | None) -> dist.ProcessGroup:
    if given is not None:
        return given
    from megatron.core import parallel_state

    return parallel_state.get_tensor_model_parallel_group()


def formula_of(width: int, group: dist.ProcessGroup | None, label_smoothing: float = 0) -> Formula:
    if not 0 <= label_smoothing < 1:
        raise ValueError(f"label_smoothing must be at least 0 and below 1, not {label_smoothing}.")
    shard, shards = shard_of(group)
    vocab_size = width * shards
    # Megatron spreads the smoothing over the other labels only; torch includes the true one.
    smoothing = label_smoothing * vocab_size / max(vocab_size - 1, 1) if label_smoothing else None
    return Formula(vocab_size, width * shard, None, smoothing, None, None, None)


def _overwrite_rule(model: torch.nn.Module | None) -> Overwrite:
    if model is None:
        return False
    if torch.compiler.is_compiling():
        _MODEL_PATCH.note("the logits' memory is not reused under torch.compile")
        return False
    # A hook may have started a copy on another stream, which holds no reference that we can see.
    if head_has_forward_hook(model):
        _MODEL_PATCH.note("the logits' memory is not reused: the output layer has a forward hook")
        return False
    return _nobody_else_reads


def head_has_forward_hook(model: torch.nn.Module) -> bool:
    t5_head = getattr(model, "lm_head", None)
    layers = getattr(model, "output_layer", None), t5_head, getattr(t5_head, "output_layer", None)
    hooked = any(getattr(layer, "_forward_hooks", None) for layer in layers)
    return hooked or bool(torch.nn.modules.module._global_forward_hooks)


def _nobody_else_reads(logits: Tensor) -> bool:
    if has_other_readers(logits):
        _MODEL_PATCH.note("the logits' memory is not reused: other code still holds them")
        return False
    return True
