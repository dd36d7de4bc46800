"""Translates calls of Megatron's cross-entropy into ours."""

import functools
import sys
import threading
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..._engine import Record, settings, verification
from ...kernels.loss.options import Options
from ...ops._collectives import Group, shard_of
from ...ops._device import lacks_kernels
from ...ops.loss.autograd import differentiable_loss
from ...ops.loss.checks import check_tensors
from . import verifying
from .logits import called_by_megatron, plan

_BATCH_INVARIANCE = "megatron.core.transformer.custom_layers.batch_invariant_kernels"

Loss = Callable[..., Tensor]

# Megatron's own method stands between the model and the loss, and passes nothing extra along.
_caller = threading.local()
_NO_MODEL = None, False


def telling_the_loss_its_model(original: Callable[..., Any], record: Record) -> Callable[..., Any]:
    def compute_language_model_loss(self: Any, **arguments: Any) -> Any:
        _caller.model = self, not torch.compiler.is_compiling() and called_by_megatron()
        try:
            return original(self, **arguments)
        finally:
            _caller.model = _NO_MODEL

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


def replacement(stock: Loss, record: Record) -> Loss:
    def vocab_parallel_loss(vocab_parallel_logits: Tensor, target: Tensor, **given: Any) -> Tensor:
        logits, (model, from_megatron) = vocab_parallel_logits, getattr(_caller, "model", _NO_MODEL)
        check_tensors(logits, target)
        tp_group = tensor_parallel_group(given.get("tp_group"))
        # As with parallel_output=False. Shapes and Megatron's config decide, so all ranks agree.
        whole = model is not None and logits.size(-1) == getattr(model, "vocab_size", None)
        smoothing = given.get("label_smoothing", 0.0)
        options, group = options_of(logits.size(-1), None if whole else tp_group, smoothing)
        # Stock copies the labels too, so a script may refill their buffer before backward.
        target = target.clone(memory_format=torch.contiguous_format)
        # Transformer Engine's loss is told that it may, and then always does.
        memory = (True,) if given.get("overwrite_input") else plan(logits, model, from_megatron)
        loss = differentiable_loss(logits, target, None, options, group, *memory)
        if settings.current.verify and verification.is_due(record, tp_group):
            call = verifying.Call(record, functools.partial(stock, **given), options, tp_group)
            verifying.compare(call, logits, target, loss)
        return loss

    return vocab_parallel_loss


def te_replacement(stock: Loss, record: Record) -> Loss:
    ours = replacement(stock, record)
    return lambda logits, labels, **given: ours(logits, labels, **given)


def tensor_parallel_group(given: dist.ProcessGroup | None) -> dist.ProcessGroup:
    if given is not None:
        return given
    from megatron.core import parallel_state

    return parallel_state.get_tensor_model_parallel_group()


def options_of(width: int, group: Group, label_smoothing: float = 0) -> tuple[Options, Group]:
    if not 0 <= label_smoothing < 1:
        raise ValueError(f"label_smoothing must be at least 0 and below 1, not {label_smoothing}.")
    shard, shards = shard_of(group)
    vocab_size = width * shards
    # Megatron spreads the smoothing over the other labels only; torch includes the true one.
    smoothing = label_smoothing * vocab_size / max(vocab_size - 1, 1) if label_smoothing else None
    options = Options(vocab_size, width * shard, None, smoothing, None, None, None)
    return options, None if shards == 1 else group
