"""Runs Megatron's own code with two steps changed: the projection waits for the loss.

The output layer is still called, so its pre-hooks run, and MTP heads take the same two steps.
"""

import inspect
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..._engine import Record, settings, verification
from ...ops._collectives import shard_of
from ...ops.head.chunks import exceeds_budget
from ...ops.head.linear import check_head, head_for, product_type
from ...ops.head.per_token import PerToken
from .._megatron.overrides import overriding
from ..losses.cross_entropy import options_of
from . import verifying
from .logits import Deferred
from .stock_cases import stock_reason

_MTP = "megatron.core.transformer.multi_token_prediction"


def fusing_the_head(original: Callable[..., Any], record: Record) -> Callable[..., Any]:
    names = list(inspect.signature(original).parameters)
    if lacking := {"labels", "runtime_gather_output"}.difference(names):
        raise TypeError(f"it no longer has the parameter {', '.join(sorted(lacking))}")
    namespace = inspect.unwrap(original).__globals__

    def with_fused_head(*args: Any, **kwargs: Any) -> Any:
        call = dict(zip(names[: len(args)], args, strict=False), **kwargs)
        model, labels = call["self"], call.get("labels")
        if not (record.enabled and model.post_process and isinstance(labels, Tensor)):
            return original(*args, **kwargs)
        if not _is_large(model, labels):
            record.note("not needed: the logits fit head_memory_mib", warn=False)
            return original(*args, **kwargs)
        if not record.takes(stock_reason(model, call, namespace)):
            return original(*args, **kwargs)
        steps = _Steps(record, model)
        with (
            overriding(model.output_layer, _forward_impl=steps.project),
            overriding(model, compute_language_model_loss=steps.loss),
        ):
            return original(*args, **kwargs)

    return with_fused_head


def _is_large(model: Any, labels: Tensor) -> bool:
    """It asks nothing of the output layer, which one rank may have wrapped."""
    width = model.vocab_size // shard_of(model.pg_collection.tp)[1]
    matrix = next((each for each in model.parameters() if each.dim() > 1), None)
    dtype = model.config.params_dtype if matrix is None else product_type(matrix)
    return exceeds_budget(labels.numel() * width, dtype)


class _Steps:
    def __init__(self, record: Record, model: Any) -> None:
        self._record, self._group = record, model.output_layer.tp_group
        self._fusion = model.output_layer.gradient_accumulation_fusion
        # They come before the main head, and some releases log how often they guess right.
        logged = hasattr(sys.modules.get(_MTP), "_compute_mtp_acceptance_counts") and model.training
        self._guessing_heads = (model.config.mtp_num_layers or 0) if logged else 0

    def project(self, input: Tensor, weight: Tensor, sequence_parallel: bool, **_: Any) -> Deferred:
        return Deferred(input, weight, sequence_parallel)

    def loss(self, labels: Tensor, logits: Deferred) -> Tensor:
        hidden, weight, group = logits.hidden, logits.weight, self._group
        # Stock copies the labels too, so a script may refill their buffer before backward.
        target = labels.transpose(0, 1).clone(memory_format=torch.contiguous_format)
        check_head(hidden, weight, target, group, logits.sequence_parallel)
        options, shared = options_of(len(weight), group)
        options = options._replace(scale=logits.scale)
        head = head_for(hidden, weight, target, options, shared, logits.sequence_parallel)
        head = head._replace(accumulation_fusion=self._fusion)
        if self._guessing_heads > 0:
            loss, peaks = PerToken.apply(
                hidden, weight, target, None, head._replace(with_peaks=True)
            )
            logits.peaks = peaks.view(*target.shape, 2)
        else:
            loss = PerToken.apply(hidden, weight, target, None, head)
        self._guessing_heads -= 1
        if settings.current.verify and verification.is_due(self._record, group):
            call = verifying.Call(self._record, head, group, hidden, weight, target)
            verifying.compare(call, loss)
        return loss.transpose(0, 1).contiguous()
