"""Log-probabilities and entropy by the RL frameworks' conventions, for arguments that fit.

They mask tokens afterwards, so every token gets its entropy. A label outside the vocabulary, such
as -100 or an image's placeholder, gets a log-probability of 0, which has no gradient.
"""

import torch
from torch import Tensor

from ...kernels.loss.options import Options
from .._collectives import Group
from ..head.linear import gemm_dtype, head_for
from ..head.per_token import PerToken
from ..loss.autograd import differentiable_loss, nobody_else_reads
from ..loss.checks import checked_options, with_entropy


def from_logits(
    logits: Tensor,
    labels: Tensor,
    group: Group,
    temperature: float | Tensor = 1.0,
    with_copy: bool = False,  # backward reads a copy, so the caller may edit the logits
) -> tuple[Tensor, Tensor]:
    """The gradient takes the logits' memory, unless something else still holds them."""
    options, group = _options(logits.size(-1), group)
    target, known = _within_vocabulary(labels, options)
    tempered = with_entropy(options, temperature, target)
    loss, entropy = differentiable_loss(
        logits, target, *tempered, group, nobody_else_reads, with_copy
    )
    return (-loss).where(known, 0.0), entropy


def entropy_from_logits(logits: Tensor, group: Group) -> Tensor:
    any_labels = logits.new_zeros(logits.shape[:-1], dtype=torch.int64)
    return from_logits(logits, any_labels, group)[1]


def from_hidden(
    hidden: Tensor, weight: Tensor, labels: Tensor, group: Group, temperature: float, rounded: bool
) -> tuple[Tensor, Tensor]:
    """The gradient of `hidden` is this shard's part alone. The caller sums it over the group.

    The logits are `rounded` to the operands' type, or stay in fp32.
    """
    options, group = _options(len(weight), group)
    target, known = _within_vocabulary(labels, options)
    temperatures, options = with_entropy(options, temperature, target)
    options = options._replace(unrounded=not rounded and gemm_dtype(weight).itemsize == 2)
    head = head_for(hidden, weight, target, options, group, False)._replace(sums_shards=False)
    loss, entropy = PerToken.apply(hidden, weight, target, temperatures, head)
    return (-loss).where(known, 0.0), entropy


def _options(width: int, group: Group) -> tuple[Options, Group]:
    return checked_options(width, group, -100, 0.0, 1.0, None, 0.0, None)


def _within_vocabulary(labels: Tensor, options: Options) -> tuple[Tensor, Tensor]:
    """Labels that the kernels take, in a buffer of our own, and where they are the given ones."""
    target = labels.clamp(0, options.vocab_size - 1)
    return target, target == labels
