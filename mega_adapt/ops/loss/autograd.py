"""The loss's autograd function, and whose memory its gradient takes."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from ...kernels.internals import bare_apply, graph_is_retained, in_torch_func, storage_holders
from ...kernels.loss.options import Options
from .._collectives import Group
from . import rows
from .checks import refuse_second_derivative
from .exchanges import GATHER

# Whether backward may write over the saved logits, or a function of them that decides in backward.
Overwrite = bool | Callable[[Tensor], bool]


def nobody_else_reads(saved: Tensor) -> bool:
    """During backward. Any variable, view or autograd node counts, as does a retained graph."""
    return not graph_is_retained() and storage_holders(saved) == 1


def _overlaps_itself(tensor: Tensor) -> bool:
    """True if two elements may share an address, as after `expand` or `unfold`."""
    if tensor.is_contiguous():
        return False
    span = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride < span:
            return True
        span += (size - 1) * stride
    return False


class _CrossEntropy(torch.autograd.Function):
    """On a small shard all of its time is the host's, so it makes as few calls as it can."""

    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, target: Tensor, temperature: Tensor | None, how: tuple[Any, ...]
    ) -> Tensor | tuple[Tensor, Tensor]:
        options, group, overwrite, with_copy, with_normalizer, exchange = how
        results = rows.loss(logits, target, temperature, options, group, with_copy, exchange)
        loss, normalizer, entropy, saved = results
        if saved is None:  # a detached alias can become the gradient, and frees the caller's tensor
            saved = logits.detach() if overwrite else logits
        ctx.save_for_backward(saved, target, temperature, normalizer)
        ctx.options, ctx.overwrite = options, overwrite
        if entropy is not None:
            return loss, entropy
        if not with_normalizer:  # a second output costs every call time on the host
            return loss
        ctx.mark_non_differentiable(normalizer)
        return loss, normalizer

    @staticmethod
    def backward(ctx: Any, upstream: Tensor, *second: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative()
        logits, target, temperature, normalizer = ctx.saved_tensors
        options, rule = ctx.options, not is_compiling() and ctx.overwrite  # compiled autograd
        overwrite = (rule(logits) if callable(rule) else rule) and not _overlaps_itself(logits)
        of_entropy = second[0] if options.entropy else None
        gradient = rows.gradient(
            logits, target, temperature, normalizer, upstream, of_entropy, options, overwrite
        )
        if overwrite:  # autograd cannot see a kernel's writes; this makes a later reader an error
            torch.autograd.graph.increment_version(logits)
        return gradient, None, None, None


_apply = bare_apply(_CrossEntropy)


def differentiable_loss(
    logits: Tensor,
    target: Tensor,
    temperature: Tensor | None,
    options: Options,
    group: Group,  # never a group of one
    overwrite: Overwrite,
    with_copy: bool = False,  # backward reads a copy, so the caller may edit the logits
    with_normalizer: bool = False,
    exchange: str = GATHER,
) -> Any:
    """The loss, alone or with its entropy or normalizer, for arguments that were checked."""
    apply = _CrossEntropy.apply
    if is_compiling():  # the compiler owns the saved tensors
        overwrite = False
    elif not in_torch_func():
        apply = _apply
    how = options, group, overwrite, with_copy, with_normalizer, exchange
    return apply(logits, target, temperature, how)
