"""Vocab-parallel cross-entropy: its one collective and its autograd function."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.compiler import is_compiling, is_dynamo_compiling

from ...kernels.loss.formula import Formula
from .._collectives import all_gather
from . import operators as _operators
from . import steps as _launch
from .checks import check_tensors, checked_formula, refuse_second_derivative, sharing
from .memory import overlaps_itself

# Whether backward may write over the logits, or a function of them that decides in backward.
Overwrite = bool | Callable[[Tensor], bool]


def gathered(statistics: Tensor, group: dist.ProcessGroup | None) -> Tensor:
    """Every shard's. Gathering, unlike reducing, lets every rank add in the same order."""
    if group is None:
        return statistics[None]
    everyones = statistics.new_empty((group.size(), *statistics.shape))
    all_gather(everyones, statistics[None], group)
    return everyones


def loss_of(
    logits: Tensor,
    target: Tensor,
    formula: Formula,
    group: dist.ProcessGroup | None,
    compiling: bool = False,
) -> list[Tensor]:
    """The loss, its normalizer and, if the formula asks for it, the entropy."""
    steps: Any = _operators if compiling else _launch
    if group is None:
        return steps.whole_loss(logits, target, formula)
    mine = steps.shard_statistics(logits, target, formula)
    return steps.combined_loss(gathered(mine, group), target, formula)


class _CrossEntropy(torch.autograd.Function):
    """On a small shard all of its time is the host's, so it makes as few calls as it can."""

    @staticmethod
    def forward(
        ctx: Any,
        logits: Tensor,
        target: Tensor,
        formula: Formula,
        group: dist.ProcessGroup | None,
        overwrite: Overwrite,
        with_normalizer: bool,
        compiling: bool,
    ) -> Tensor | tuple[Tensor, Tensor]:
        loss, normalizer, *entropy = loss_of(logits, target, formula, group, compiling)
        # A detached alias can become the gradient, and does not keep the caller's tensor alive.
        ctx.save_for_backward(logits.detach() if overwrite else logits, target, normalizer)
        ctx.formula, ctx.overwrite, ctx.compiling = formula, overwrite, compiling
        if entropy:
            return loss, entropy[0]
        if not with_normalizer:  # a second output costs every call time on the host
            return loss
        ctx.mark_non_differentiable(normalizer)
        return loss, normalizer

    @staticmethod
    def backward(ctx: Any, upstream: Tensor, *second: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative()
        logits, target, normalizer = ctx.saved_tensors
        formula, overwrite = ctx.formula, ctx.overwrite
        entropy_upstream = second[0] if formula.entropy else None
        arguments = logits, target, normalizer, upstream, entropy_upstream, formula
        if ctx.compiling or is_dynamo_compiling():  # the second under compiled autograd
            return _operators.gradient(*arguments), None, None, None, None, None, None
        overwrite = overwrite(logits) if callable(overwrite) else overwrite
        overwrite = overwrite and not overlaps_itself(logits)
        gradient = _launch.gradient_into(*arguments, overwrite=overwrite)
        if overwrite:  # autograd cannot see a kernel's writes; this makes a later reader an error
            torch.autograd.graph.increment_version(logits)
        return gradient, None, None, None, None, None, None


# What `_CrossEntropy.apply` ends in, outside torch.func's transforms.
_apply = super(torch.autograd.Function, _CrossEntropy).apply  # type: ignore[misc]


def apply_formula(
    logits: Tensor,
    target: Tensor,
    formula: Formula,
    group: dist.ProcessGroup | None,
    overwrite: Overwrite,
    with_normalizer: bool = False,
) -> Any:
    """The loss, alone or with its entropy or normalizer, for tensors that were checked."""
    group = sharing(group)
    if is_compiling():  # the compiler owns the saved tensors
        return _CrossEntropy.apply(logits, target, formula, group, False, with_normalizer, True)
    apply = _CrossEntropy.apply if torch._C._are_functorch_transforms_active() else _apply
    return apply(logits, target, formula, group, overwrite, with_normalizer, False)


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
    options = ignore_index, label_smoothing, logit_scale, softcap, z_loss, vocab_size
    formula = checked_formula(logits.shape[-1], group, *options)
    return apply_formula(logits, target, formula, group, bool(inplace_backward))
