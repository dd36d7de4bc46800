"""verl's log-probs, entropy, their use in its Megatron engine, and its two fused heads."""

import functools
import math
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..._engine import Record
from ...ops._collectives import Group, shard_of
from ...ops.head.linear import gemm_dtype
from ...ops.rl import policy
from .._megatron.loss import tensor_parallel_group
from .serving import Choice, entropy_type

Function = Callable[..., Any]

_PADDING_TEMPERATURE = 1e-8  # what verl's engine puts in place of 0
_FUSED_FORWARD = "verl.models.mcore.model_forward_fused"
_SUMS = "_GatherFromSequenceParallelRegionBackward", "_CopyToModelParallelRegionBackward"
_TF32_EPSILON = 2**-10  # its kernel multiplies fp32 in that type


def log_probs(original: Function, record: Record) -> Function:
    def vocab_parallel_log_probs_from_logits(logits: Tensor, labels: Tensor) -> Tensor:
        group = tensor_parallel_group(None)

        def ours(logits: Tensor, labels: Tensor) -> Tensor:
            # Stock works on an fp32 copy of 16-bit logits, so its callers may edit those later.
            trained = logits.requires_grad and torch.is_grad_enabled()
            with_copy = trained and logits.dtype != torch.float32
            return policy.from_logits(logits, labels, group, with_copy=with_copy)[0]

        return Choice(record, group, original, ours).on_logits(logits, labels)

    return vocab_parallel_log_probs_from_logits


def entropy(original: Function, record: Record) -> Function:
    def vocab_parallel_entropy(vocab_parallel_logits: Tensor) -> Tensor:
        group = tensor_parallel_group(None)

        def ours(logits: Tensor) -> Tensor:
            return policy.entropy_from_logits(logits, group).to(entropy_type(logits))

        return Choice(record, group, original, ours).on_logits(vocab_parallel_logits)

    return vocab_parallel_entropy


def chunked_entropy(original: Function, record: Record) -> Function:
    def vocab_parallel_entropy_with_chunking(
        vocab_parallel_logits: Tensor, chunk_size: int = 2048
    ) -> Tensor:
        group = tensor_parallel_group(None)
        stock = functools.partial(original, chunk_size=chunk_size)
        ours = functools.partial(policy.entropy_from_logits, group=group)  # it needs no chunks
        return Choice(record, group, stock, ours).on_logits(vocab_parallel_logits)

    return vocab_parallel_entropy_with_chunking


def logits_processor(original: Function, record: Record) -> Function:
    """One pass in place of a division, a clone, the entropy and the log-probs."""

    def _lm_head_logits_processor(
        self: Any, logits: Tensor, label: Tensor, temperature: Tensor, **options: Any
    ) -> dict[str, Tensor]:
        group = tensor_parallel_group(None)

        def ours(logits: Tensor, label: Tensor, temperature: Tensor) -> dict[str, Tensor]:
            temperature.masked_fill_(temperature <= 0, _PADDING_TEMPERATURE)
            log_probs, entropy = policy.from_logits(logits, label, group, temperature)
            if not options["calculate_entropy"]:
                return {"log_probs": log_probs}
            if not self.engine_config.entropy_from_logits_with_chunking:
                entropy = entropy.to(entropy_type(logits))
            return {"entropy": entropy, "log_probs": log_probs}

        others = "calculate_sum_pi_squared", "distillation_use_topk", "distillation_only"
        reason = next((f"the batch sets {name}" for name in others if options[name]), None)
        stock = functools.partial(original, self, **options)
        return Choice(record, group, stock, ours, reason).on_logits(logits, label, temperature)

    return _lm_head_logits_processor


def fused_head(original: Function, record: Record) -> Function:
    def linear_cross_entropy(
        hidden: Tensor,
        weight: Tensor,
        labels: Tensor,
        temperature: float = 1.0,
        reduction: str = "none",
        dist_process_group: Group = None,
    ) -> tuple[Tensor, Tensor]:
        def stock(*tensors: Tensor) -> tuple[Tensor, Tensor]:
            return original(*tensors, temperature, reduction, dist_process_group)

        def ours(hidden: Tensor, weight: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
            rows = hidden.flatten(0, -2), weight, labels.flatten()
            return policy.from_hidden(*rows, dist_process_group, temperature, rounded=False)

        if record.enabled and sys._getframe(1).f_globals.get("__name__") == _FUSED_FORWARD:
            hidden = _with_its_gradient_summed(hidden, dist_process_group)
        reason = _odd_temperature(temperature)
        if str(reduction).lower() != "none":
            reason = f"the reduction is {reduction}"
        rounding = _TF32_EPSILON if getattr(hidden, "dtype", None) == torch.float32 else 0.0
        call = Choice(record, dist_process_group, stock, ours, reason, rounding)
        return call.on_hidden(hidden, weight, labels)

    return linear_cross_entropy


def _with_its_gradient_summed(hidden: Tensor, group: Group) -> Tensor:
    """Each shard gives a part of it. verl's model adds them up only under sequence parallelism."""
    from megatron.core.tensor_parallel import copy_to_tensor_model_parallel_region

    if shard_of(group)[1] == 1 or type(hidden.grad_fn).__name__ in _SUMS:
        return hidden
    return copy_to_tensor_model_parallel_region(hidden, group=group)


def chunked_head(original: Function, record: Record) -> Function:
    def forward(
        self: Any,
        hidden_states: Tensor,
        vocab_weights: Tensor,
        input_ids: Tensor,
        temperature: float = 1.0,
    ) -> tuple[Tensor, Tensor]:
        def ours(hidden: Tensor, weight: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
            labels = labels.reshape(hidden.shape[:-1])
            log_probs, entropy = policy.from_hidden(
                hidden, weight, labels, None, temperature, rounded=True
            )
            return log_probs, entropy.to(hidden.dtype)

        reason = _odd_temperature(temperature)
        if (backend := getattr(self, "impl_backend", "torch")) != "torch":
            reason = f"the backend is {backend}"
        stock = functools.partial(original, self, temperature=temperature)
        call = Choice(record, None, stock, ours, reason, torch.finfo(gemm_dtype(hidden_states)).eps)
        return call.on_hidden(hidden_states, vocab_weights, input_ids)

    return forward


def _odd_temperature(temperature: Any) -> str | None:
    if isinstance(temperature, int | float) and 0 < temperature < math.inf:
        return None
    return "the temperature is not a positive number"
