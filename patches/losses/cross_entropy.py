"""Translates calls of Megatron's cross-entropy into ours."""

import functools
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..._engine import Record
from ...ops._collectives import shard_of
from ...ops.loss import exchanges
from ...ops.loss.autograd import differentiable_loss
from ...ops.loss.checks import check_tensors
from .._megatron import bypass
from .._megatron.loss import chose_another_loss as chose_another_loss
from .._megatron.loss import needs_stock_arithmetic, options_of, tensor_parallel_group
from .._megatron.taking_part import is_expected
from . import stepping_aside, verifying
from .logits import called_by_megatron, plan

_CALLED = ("get_tensor_model_parallel_group",)  # by us too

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


def plain(stock: Loss, record: Record) -> Loss:
    return _replacement(stock, record, exchanges.PLAIN)


def fused(stock: Loss, record: Record) -> Loss:
    return _replacement(stock, record, exchanges.FUSED)


def transformer_engines(stock: Loss, record: Record) -> Loss:
    """Its own exchange is private, and changes by release."""
    ours = _replacement(stock, record, exchanges.GATHER)
    return lambda logits, labels, **given: ours(logits, labels, **given)


def _replacement(stock: Loss, record: Record, exchange: str) -> Loss:
    @torch.compiler.assume_constant_result
    def why_not_bypassed() -> str | None:
        """torch.compile asks this once, while it traces, and still runs our loss."""
        return bypass.why_not_body(stock, but=_CALLED)

    def vocab_parallel_loss(vocab_parallel_logits: Tensor, target: Tensor, **given: Any) -> Tensor:
        logits, (model, from_megatron) = vocab_parallel_logits, getattr(_caller, "model", _NO_MODEL)
        if not record.takes(why_not_bypassed()):
            if not is_expected(record):
                return stock(logits, target, **given)
            ranks = tensor_parallel_group(given.get("tp_group"))
            awaited = exchange == exchanges.GATHER and not _is_whole(logits, model)
            return stepping_aside.stock_loss(stock, record, logits, target, ranks, awaited, given)
        check_tensors(logits, target)
        tp_group = tensor_parallel_group(given.get("tp_group"))
        whole, smoothing = _is_whole(logits, model), given.get("label_smoothing", 0.0)
        options, group = options_of(logits.size(-1), None if whole else tp_group, smoothing)
        if (whole or smoothing) and exchange != exchanges.GATHER:
            _mark_as_beyond_stock(record, tp_group)
        if whole and exchange != exchanges.GATHER and shard_of(tp_group)[1] > 1:
            group = tp_group  # for the sake of a rank that runs stock's
        # Stock copies the labels too, so a script may refill their buffer before backward.
        target = target.clone(memory_format=torch.contiguous_format)
        # Transformer Engine's loss is told that it may, and then always does.
        overwrite, with_copy = (
            (True, False) if given.get("overwrite_input") else plan(logits, model, from_megatron)
        )
        loss = differentiable_loss(
            logits, target, None, options, group, overwrite, with_copy, exchange=exchange
        )
        if stepping_aside.all_verify(record, tp_group, logits.device):
            call = verifying.Comparison(
                record, functools.partial(stock, **given), options, tp_group
            )
            verifying.compare(call, logits, target, loss)
        return loss

    return vocab_parallel_loss


def _mark_as_beyond_stock(record: Record, tp_group: Any) -> None:
    if not torch.compiler.is_compiling() and shard_of(tp_group)[1] > 1:
        record.beyond_stock = "stock's loss is wrong for it under tensor parallelism"


def _is_whole(logits: Tensor, model: Any) -> bool:
    """As with parallel_output=False. Shapes and Megatron's config decide, so all ranks agree."""
    return model is not None and logits.size(-1) == getattr(model, "vocab_size", None)


def why_stock(vocab_parallel_logits: Tensor, **_: Any) -> str | None:
    return needs_stock_arithmetic(vocab_parallel_logits)


def why_te(logits: Any, labels: Any, tp_group: Any, **options: Any) -> str | None:
    if options.get("return_argmax"):
        return "Transformer Engine's loss finds MTP's guesses in the same pass"
    if tp_group is None or labels.shape != logits.shape[:-1]:
        return "the call has no tensor-parallel group, or labels of another shape"
    return needs_stock_arithmetic(logits)
