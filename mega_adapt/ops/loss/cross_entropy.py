"""Cross-entropy, log-probabilities and entropy of logits whose vocabulary may be sharded."""

import torch
import torch.distributed as dist
from torch import Tensor

from .autograd import differentiable_loss
from .checks import check_float, check_tensors, checked_options, with_entropy


def cross_entropy(
    logits: Tensor,
    target: Tensor,
    *,
    group: dist.ProcessGroup | None = None,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
    vocab_size: int | None = None,
    inplace_backward: bool = False,
) -> Tensor:
    """The fp32 cross-entropy of each token, with the same bits on every rank of `group`.

    Args:
        logits: `[..., vocabulary / group size]`, in fp32, fp16 or bf16.
        target: `[...]`, indices into the whole vocabulary, the same on every rank.
        group: the ranks that hold equal shards in rank order, or None if there are no shards.
        ignore_index: tokens with this label get a loss and a gradient of exactly 0.
        label_smoothing: the probability spread over the whole vocabulary, as in torch.
        logit_scale: multiplies the logits first.
        softcap: then replaces each logit x with `softcap * tanh(x / softcap)`.
        z_loss: adds `z_loss * logsumexp(x) ** 2`.
        vocab_size: the true size; columns past it get no probability and no gradient.
        inplace_backward: lets backward write the gradient over the logits.
    """
    check_tensors(logits, target)
    keywords = ignore_index, label_smoothing, logit_scale, softcap, z_loss, vocab_size
    options, group = checked_options(logits.shape[-1], group, *keywords)
    return differentiable_loss(logits, target, None, options, group, bool(inplace_backward))


def log_probs_and_entropy(
    logits: Tensor,
    target: Tensor,
    *,
    group: dist.ProcessGroup | None = None,
    temperature: float | Tensor = 1.0,
    ignore_index: int = -100,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    vocab_size: int | None = None,
    inplace_backward: bool = False,
) -> tuple[Tensor, Tensor]:
    """Each token's fp32 log-probability of its label, and its entropy, from one read.

    `temperature`, a number or one per token, divides the logits after `logit_scale` and `softcap`.
    Ignored tokens get 0 for both results. The other arguments are `cross_entropy`'s.
    """
    check_tensors(logits, target)
    keywords = ignore_index, 0.0, logit_scale, softcap, 0.0, vocab_size
    options, group = checked_options(logits.shape[-1], group, *keywords)
    tempered = with_entropy(options, temperature, target)
    loss, entropies = differentiable_loss(logits, target, *tempered, group, bool(inplace_backward))
    return -loss, entropies


def entropy(
    logits: Tensor,
    *,
    group: dist.ProcessGroup | None = None,
    temperature: float | Tensor = 1.0,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    vocab_size: int | None = None,
    inplace_backward: bool = False,
) -> Tensor:
    """Each token's fp32 entropy, in nats. The arguments are `log_probs_and_entropy`'s."""
    check_float("logits", logits)
    if not logits.dim() or not logits.shape[-1]:
        raise ValueError(f"logits must have shape [..., vocabulary], not {list(logits.shape)}.")
    # Any label will do: its loss is dropped, and gets an upstream gradient of 0.
    target = logits.new_zeros(logits.shape[:-1], dtype=torch.int64)
    keywords = -100, 0.0, logit_scale, softcap, 0.0, vocab_size
    options, group = checked_options(logits.shape[-1], group, *keywords)
    tempered = with_entropy(options, temperature, target)
    return differentiable_loss(logits, target, *tempered, group, bool(inplace_backward))[1]
