"""Sends each step of the loss to Triton or to its torch twin, and shows it to torch.compile."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..kernels import formula as layout
from ..kernels.formula import Formula
from ._device import kernels_for

_FORMULA_SCHEMA = (
    "SymInt vocab_size, SymInt shard_start, SymInt? ignore_index, "
    "float? smoothing, float? scale, float? softcap, float? z_loss, bool entropy"
)


def _step(tensors: str, returns: str, fake: Callable[..., Any]) -> Callable[..., Any]:
    """Registers `step(*tensors, formula)` as an operator that torch.compile keeps whole.

    Eager calls skip the operator, whose dispatch costs more than a small kernel.
    """
    names = tensors.split(",")
    schema = f"({tensors}, {_FORMULA_SCHEMA}) -> {returns}"

    def register(step: Callable[..., Any]) -> Callable[..., Any]:
        def flat(*arguments: Any) -> Any:
            return step(*arguments[: len(names)], Formula(*arguments[len(names) :]))

        operator = torch.library.custom_op(
            f"mega_adapt::{step.__name__}", flat, mutates_args=(), schema=schema
        )
        operator.register_fake(fake)

        def call(*arguments: Any) -> Any:
            if torch.compiler.is_compiling():
                return operator(*arguments[:-1], *arguments[-1])
            return step(*arguments)

        return call

    return register


def _fake_loss(source: Tensor, target: Tensor, *formula: Any) -> list[Tensor]:
    normalizer = source.new_empty((*target.shape, layout.NORMALIZER), dtype=torch.float32)
    entropy = [normalizer.new_empty(target.shape)] if Formula(*formula).entropy else []
    return [normalizer.new_empty(target.shape), normalizer, *entropy]


def _fake_statistics(logits: Tensor, target: Tensor, *_: Any) -> Tensor:
    return logits.new_empty((*target.shape, layout.STATISTICS), dtype=torch.float32)


def _fake_gradient(logits: Tensor, *_: Any) -> Tensor:
    return logits.new_empty(logits.shape)


def _label_error(target: Tensor, formula: Formula) -> IndexError:
    bad = target[layout.bad_labels(target, formula)]
    found = f"Found {bad[0].item()}" if bad.numel() else "Found on another rank of the group"
    return IndexError(
        f"{layout.LABEL_OUT_OF_RANGE} {found}, with a vocabulary of {formula.vocab_size}."
    )


def _check_labels(target: Tensor, formula: Formula) -> None:
    # On CUDA the kernels assert instead, since reading a verdict would stall the host.
    if target.is_cpu and layout.bad_labels(target, formula).any():
        raise _label_error(target, formula)


@_step("Tensor logits, Tensor target", "Tensor[]", _fake_loss)
def whole_loss(logits: Tensor, target: Tensor, formula: Formula) -> list[Tensor]:
    _check_labels(target, formula)
    return kernels_for("loss", logits).whole_loss(logits, target.contiguous(), formula)


def loss_and_gradient(logits: Tensor, target: Tensor, upstream: Tensor, formula: Formula) -> Tensor:
    """For one contiguous chunk of unsharded logits, which their gradient replaces."""
    _check_labels(target, formula)
    return kernels_for("loss", logits).loss_and_gradient(logits, target, upstream, formula)


@_step("Tensor logits, Tensor target", "Tensor", _fake_statistics)
def shard_statistics(logits: Tensor, target: Tensor, formula: Formula) -> Tensor:
    return kernels_for("loss", logits).shard_statistics(logits, target.contiguous(), formula)


@_step("Tensor statistics, Tensor target", "Tensor[]", _fake_loss)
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
    if entropy_upstream is not None:
        entropy_upstream = entropy_upstream.contiguous()
    return kernels_for("loss", logits).gradient(
        logits, *per_token, entropy_upstream, formula, overwrite
    )


@_step(
    "Tensor logits, Tensor target, Tensor normalizer, Tensor upstream, Tensor? entropy_upstream",
    "Tensor",
    _fake_gradient,
)
def gradient(*arguments: Any) -> Tensor:
    return gradient_into(*arguments, overwrite=False)
