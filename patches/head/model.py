"""Runs Megatron's own code with two steps changed: the projection waits for the loss.

The output layer is still called, so its pre-hooks run, and MTP heads take the same two steps.
"""

import inspect
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..._engine import Record
from ...ops._collectives import shard_of
from ...ops.head.chunks import exceeds_budget, fewer_rows
from ...ops.head.linear import check_head, gemm_dtype, head_for
from ...ops.head.per_token import PerToken
from ...ops.head.weighted_sum import OfFrozenWeight, goes_ahead
from .._megatron import verify
from .._megatron.head_loan import LOANS, Loan
from .._megatron.loss import MTP, options_of
from .._megatron.overrides import overriding
from . import verifying
from .logits import Deferred
from .stock_cases import stock_reason

IS_SETTLED = "_mega_adapt_head_is_settled"  # on the model, while a caller has decided for it


def fusing_the_head(original: Callable[..., Any], record: Record) -> Callable[..., Any]:
    names = list(inspect.signature(original).parameters)
    if lacking := {"labels", "runtime_gather_output"}.difference(names):
        raise TypeError(f"it no longer has the parameter {', '.join(sorted(lacking))}")
    namespace = inspect.unwrap(original).__globals__

    def with_fused_head(*args: Any, **kwargs: Any) -> Any:
        call = dict(zip(names[: len(args)], args, strict=False), **kwargs)
        if not is_wanted(record, model := call["self"], call.get("labels")):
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


def is_wanted(record: Record, model: Any, labels: Any) -> bool:
    """The same answer on each tensor-parallel rank."""
    if not (record.enabled and model.post_process) or hasattr(model, IS_SETTLED):
        return False
    loan = _loan_of(model)
    if loan is not None:
        loan.has_labels, loan.was_fused = isinstance(labels, Tensor), False
        loan.bytes_a_token = _width(model) * model.config.params_dtype.itemsize
    if not isinstance(labels, Tensor):
        return False
    if not (large := _is_large(model, labels) or bool(loan and loan.is_asked)):
        record.note("not needed: the logits fit head_memory_mib", warn=False)
    return large


def _loan_of(model: Any) -> Loan | None:
    """HybridModel's head decides before its layers have run, and so cannot lend to them."""
    if torch.compiler.is_compiling() or not (model.training and torch.is_grad_enabled()):
        return None
    return LOANS.get(model.decoder) if LOANS and hasattr(model, "_postprocess") else None


def _buffers(head: Any, hidden: Tensor, weight: Tensor) -> int:
    """The bytes that we hold beside a chunk of logits, and stock does not."""
    sums_in_fp32 = head.of_weight and weight.itemsize < 4 and not head.accumulation_fusion
    return 3 * hidden.nbytes + 4 * weight.numel() * int(sums_in_fp32)


def _width(model: Any) -> int:
    """It asks nothing of the output layer, which one rank may have wrapped."""
    return int(model.vocab_size // shard_of(model.pg_collection.tp)[1])


def _is_large(model: Any, labels: Tensor) -> bool:
    matrix = next((each for each in model.parameters() if each.dim() > 1), None)
    dtype = model.config.params_dtype if matrix is None else gemm_dtype(matrix)
    return exceeds_budget(labels.numel() * _width(model), dtype)


class _Steps:
    def __init__(self, record: Record, model: Any) -> None:
        self._record, self._model = record, model
        # They come before the main head, and some releases log how often they guess right.
        logged = hasattr(sys.modules.get(MTP), "_compute_mtp_acceptance_counts") and model.training
        self._guessing_heads = (model.config.mtp_num_layers or 0) if logged else 0

    def project(self, input: Tensor, weight: Tensor, sequence_parallel: bool, **_: Any) -> Deferred:
        return Deferred(input, weight, sequence_parallel)

    def loss(self, labels: Tensor, logits: Deferred) -> Tensor:
        loss, logits.peaks = fused_loss(
            self._record,
            self._model,
            *(labels, logits.hidden, logits.weight, logits.scale, logits.sequence_parallel),
            with_peaks=self._guessing_heads > 0,
        )
        self._guessing_heads -= 1
        return loss


def fused_loss(
    record: Record,
    model: Any,
    labels: Tensor,
    hidden: Tensor,
    weight: Tensor,
    scale: float | None,
    sequence_parallel: bool = False,
    **fields: Any,
) -> tuple[Tensor, Tensor | None]:
    """The losses in the labels' layout, and the peaks if the `Head`'s fields ask for them."""
    layer, peaks = model.output_layer, None
    group = layer.tp_group
    # Stock copies the labels too, so a script may refill their buffer before backward.
    target = labels.transpose(0, 1).clone(memory_format=torch.contiguous_format)
    check_head(hidden, weight, target, group, sequence_parallel)
    options, shared = options_of(len(weight), group)
    head = head_for(
        hidden, weight, target, options._replace(scale=scale), shared, sequence_parallel
    )
    head = head._replace(accumulation_fusion=layer.gradient_accumulation_fusion, **fields)
    is_ahead = goes_ahead(head)
    if (loan := _loan_of(model)) is not None:
        spared = loan.amount + loan.is_asked * _buffers(head, hidden, weight)
        rows = -(-spared // (len(weight) * head.dtype.itemsize))
        head = head._replace(chunk=fewer_rows(head.chunk, rows))
        loan.was_fused, loan.is_frozen, loan.is_asked, loan.amount = True, is_ahead, False, 0
    if is_ahead:
        loss = OfFrozenWeight.apply(hidden, weight, target, head)
    else:
        loss = PerToken.apply(hidden, weight, target, None, head)
    if head.with_peaks:
        loss, peaks = loss[0], loss[1].view(*target.shape, 2)
    if verify.is_due(record, group):
        head = head._replace(with_peaks=False)
        verifying.compare(verifying.Comparison(record, head, group, hidden, weight, target), loss)
    return loss.transpose(0, 1).contiguous(), peaks
