"""Sends each step of the loss to Triton or to its torch twin."""

from torch import Tensor

from ...kernels.loss import formula as layout
from ...kernels.loss.formula import Formula
from .._device import kernels_for


def _label_error(target: Tensor, formula: Formula) -> IndexError:
    bad = target[layout.bad_labels(target, formula)]
    found = f"Found {bad[0].item()}" if bad.numel() else "Found on another rank of the group"
    return IndexError(
        f"{layout.LABEL_OUT_OF_RANGE} {found}, with a vocabulary of {formula.vocab_size}."
    )


def _check_labels(target: Tensor, formula: Formula) -> None:
    """For the CPU. On CUDA the kernels assert, since reading a verdict would stall the host."""
    if layout.bad_labels(target, formula).any():
        raise _label_error(target, formula)


def whole_loss(logits: Tensor, target: Tensor, formula: Formula) -> list[Tensor]:
    if target.is_cpu:
        _check_labels(target, formula)
    return kernels_for("loss", logits).whole_loss(logits, target.contiguous(), formula)


def loss_and_gradient(logits: Tensor, target: Tensor, upstream: Tensor, formula: Formula) -> Tensor:
    """For one contiguous chunk of unsharded logits, which their gradient replaces."""
    if target.is_cpu:
        _check_labels(target, formula)
    return kernels_for("loss", logits).loss_and_gradient(logits, target, upstream, formula)


def shard_statistics(logits: Tensor, target: Tensor, formula: Formula) -> Tensor:
    return kernels_for("loss", logits).shard_statistics(logits, target.contiguous(), formula)


def combined_loss(statistics: Tensor, target: Tensor, formula: Formula) -> list[Tensor]:
    if target.is_cpu:
        widths = statistics[..., layout.WIDTH]
        if (widths != widths[0]).any():
            raise ValueError(layout.UNEVEN_SHARDS)
        if statistics[..., layout.BAD_LABEL].any():
            raise _label_error(target, formula)
    return kernels_for("loss", target).combined_loss(
        statistics.contiguous(), target.contiguous(), formula
    )


def gradient_into(
    logits: Tensor,
    target: Tensor,
    normalizer: Tensor,
    upstream: Tensor,
    entropy_upstream: Tensor | None,
    formula: Formula,
    *,
    overwrite: bool,
) -> Tensor:
    per_token = target.contiguous(), normalizer.contiguous(), upstream.contiguous()
    second = None if entropy_upstream is None else entropy_upstream.contiguous()
    return kernels_for("loss", logits).gradient(logits, *per_token, second, formula, overwrite)
