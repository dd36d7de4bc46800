"""Entropy and log-probabilities over a sharded vocabulary, from the cross-entropy's kernels."""

import torch
import torch.distributed as dist
from torch import Tensor

from .checks import check_float, check_tensors, checked_formula, with_entropy
from .cross_entropy import apply_formula


def log_probs_and_entropy(
    logits: Tensor,
    target: Tensor,
    *,
    group: dist.ProcessGroup | None = None,
    temperature: float = 1.0,
    ignore_index: int = -100,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    vocab_size: int | None = None,
    inplace_backward: bool = False,
) -> tuple[Tensor, Tensor]:
    """Each token's fp32 log-probability of its label, and its entropy, from one read.

    `temperature` divides the logits, after `logit_scale` and `softcap`. Ignored tokens get 0 for
    both results. The other arguments are `cross_entropy`'s.
    """
    check_tensors(logits, target)
    options = ignore_index, 0.0, logit_scale, softcap, 0.0, vocab_size
    formula = with_entropy(checked_formula(logits.shape[-1], group, *options), temperature)
    loss, entropies = apply_formula(logits, target, formula, group, bool(inplace_backward))
    return -loss, entropies


def entropy(
    logits: Tensor,
    *,
    group: dist.ProcessGroup | None = None,
    temperature: float = 1.0,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    vocab_size: int | None = None,
    inplace_backward: bool = False,
) -> Tensor:
    """Each token's fp32 entropy, in nats. The arguments are `log_probs_and_entropy`'s."""
    check_float("logits", logits)
    if not logits.dim() or not logits.shape[-1]:
        raise ValueError(f"logits must have shape [..., vocabulary], not {list(logits.shape)}.")
    options = -100, 0.0, logit_scale, softcap, 0.0, vocab_size
    formula = with_entropy(checked_formula(logits.shape[-1], group, *options), temperature)
    # Any label will do: its loss is dropped, and gets an upstream gradient of 0.
    target = logits.new_zeros(logits.shape[:-1], dtype=torch.int64)
    return apply_formula(logits, target, formula, group, bool(inplace_backward))[1]
