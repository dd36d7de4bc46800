"""Vocab-parallel cross-entropy: its checks, its one collective and its autograd function."""

import math
import operator
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..kernels.formula import Formula
from . import _launch
from ._memory import overlaps_itself

LOGIT_TYPES = (torch.float32, torch.float16, torch.bfloat16)
_LABEL_TYPES = (torch.int64, torch.int32)

# Whether backward may write over the logits, or a function of them that decides in backward.
Overwrite = bool | Callable[[Tensor], bool]


class _CrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        logits: Tensor,
        target: Tensor,
        formula: Formula,
        group: dist.ProcessGroup | None,
        overwrite: Overwrite,
        with_normalizer: bool,
    ) -> Tensor | tuple[Tensor, Tensor]:
        if group is None:
            loss, normalizer = _launch.whole_loss(logits, target, formula)
        else:
            # Gathering, unlike reducing, lets every rank add in the same order.
            mine = _launch.shard_statistics(logits, target, formula)[None]
            everyones = mine.new_empty((group.size(), *mine.shape[1:]))
            dist.all_gather_into_tensor(everyones, mine, group=group)
            loss, normalizer = _launch.combined_loss(everyones, target, formula)
        # A detached alias can become the gradient, and does not keep the caller's tensor alive.
        ctx.save_for_backward(logits.detach() if overwrite else logits, target, normalizer)
        ctx.formula, ctx.overwrite = formula, overwrite
        if not with_normalizer:  # a second output costs every call time on the host
            return loss
        ctx.mark_non_differentiable(normalizer)
        return loss, normalizer

    @staticmethod
    def backward(ctx: Any, upstream: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled() and not torch.compiler.is_compiling():
            raise RuntimeError(
                "mega_adapt's cross-entropy has no second derivative; drop create_graph=True."
            )
        logits, target, normalizer = ctx.saved_tensors
        arguments = logits, target, normalizer, upstream, ctx.formula
        overwrite = ctx.overwrite(logits) if callable(ctx.overwrite) else ctx.overwrite
        if overwrite and not overlaps_itself(logits):
            gradient = _launch.gradient_into(*arguments, overwrite=True)
            # Autograd cannot see a kernel's writes. This makes a later reader an error.
            torch.autograd.graph.increment_version(logits)
        else:
            gradient = _launch.gradient(*arguments)
        return gradient, None, None, None, None, None


def check_tensors(logits: Tensor, target: Tensor) -> None:
    if not isinstance(logits, Tensor) or logits.dtype not in LOGIT_TYPES:
        found = getattr(logits, "dtype", type(logits))
        raise TypeError(f"logits must be a float32, float16 or bfloat16 tensor, not {found}.")
    if not isinstance(target, Tensor) or target.dtype not in _LABEL_TYPES:
        found = getattr(target, "dtype", type(target))
        raise TypeError(f"target must be an int64 or int32 tensor of labels, not {found}.")
    shape = tuple(logits.shape)
    if not shape or shape[-1] == 0 or target.shape != shape[:-1]:
        raise ValueError(
            "logits must have shape [..., vocabulary] and target the same shape without the "
            f"vocabulary; got {list(logits.shape)} and {list(target.shape)}."
        )
    if target.device != logits.device:
        raise ValueError(
            f"logits are on {logits.device} and target is on {target.device}; move the target."
        )


def shard_of(group: dist.ProcessGroup | None) -> tuple[int, int]:
    """This rank's shard and the number of shards."""
    if group is None:
        return 0, 1
    if isinstance(group, int):  # what new_group returns to the ranks left out
        raise ValueError("group must be a process group that this rank belongs to.")
    return group.rank(), group.size()


def apply_formula(
    logits: Tensor,
    target: Tensor,
    formula: Formula,
    group: dist.ProcessGroup | None,
    overwrite: Overwrite,
    with_normalizer: bool = False,
) -> Any:
    """The loss, or it and its normalizer, for tensors that passed `check_tensors`."""
    if group is not None and group.size() == 1:
        group = None
    if torch.compiler.is_compiling():
        overwrite = False  # the compiler owns the saved tensors
    return _CrossEntropy.apply(logits, target, formula, group, overwrite, with_normalizer)


def checked_formula(
    logits: Tensor,
    target: Tensor,
    group: dist.ProcessGroup | None,
    ignore_index: int,
    label_smoothing: float,
    logit_scale: float,
    softcap: float | None,
    z_loss: float,
    vocab_size: int | None,
) -> Formula:
    check_tensors(logits, target)
    shard, shards = shard_of(group)
    width = logits.shape[-1]
    for name, value in (
        ("label_smoothing", label_smoothing),
        ("logit_scale", logit_scale),
        ("softcap", softcap),
        ("z_loss", z_loss),
    ):
        if issubclass(type(value), Tensor):
            raise TypeError(f"{name} must be a Python number: a tensor would get no gradient.")
    if not 0 <= label_smoothing <= 1:
        raise ValueError(f"label_smoothing must be between 0 and 1, not {label_smoothing}.")
    if not 0 < logit_scale < math.inf:
        raise ValueError(f"logit_scale must be positive and finite, not {logit_scale}.")
    if softcap is not None and not 0 < softcap < math.inf:
        raise ValueError(f"softcap must be positive and finite, or None, not {softcap}.")
    if not 0 <= z_loss < math.inf:
        raise ValueError(f"z_loss must be finite and not negative, not {z_loss}.")
    if vocab_size is not None and not 0 < vocab_size <= width * shards:
        raise ValueError(
            f"vocab_size must be between 1 and the {width * shards} columns that {shards} "
            f"shard(s) of {width} hold, not {vocab_size}. Sharded logits need their group."
        )
    return Formula(
        vocab_size=width * shards if vocab_size is None else operator.index(vocab_size),
        shard_start=width * shard,
        ignore_index=operator.index(ignore_index),
        smoothing=float(label_smoothing) if label_smoothing else None,
        scale=float(logit_scale) if logit_scale != 1 else None,
        softcap=None if softcap is None else float(softcap),
        z_loss=float(z_loss) if z_loss else None,
    )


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
    options = ignore_index, label_smoothing, logit_scale, softcap, z_loss, vocab_size
    formula = checked_formula(logits, target, group, *options)
    return apply_formula(logits, target, formula, group, bool(inplace_backward))
