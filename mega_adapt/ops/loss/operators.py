"""The loss's steps as operators that torch.compile keeps whole.

Eager calls use `_launch` itself, as an operator's dispatch costs more than a small kernel.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...kernels.loss import formula as layout
from ...kernels.loss.formula import Formula
from . import steps as _launch

_FORMULA_SCHEMA = (
    "SymInt vocab_size, SymInt shard_start, SymInt? ignore_index, "
    "float? smoothing, float? scale, float? softcap, float? z_loss, bool entropy"
)

Step = Callable[..., Any]


def _operator(name: str, step: Step, tensors: str, returns: str, fake: Step) -> Step:
    """Registers `step(*tensors, formula)`."""
    count = len(tensors.split(","))

    def flat(*arguments: Any) -> Any:
        return step(*arguments[:count], Formula(*arguments[count:]))

    schema = f"({tensors}, {_FORMULA_SCHEMA}) -> {returns}"
    operator = torch.library.custom_op(f"mega_adapt::{name}", flat, mutates_args=(), schema=schema)
    operator.register_fake(fake)
    return lambda *arguments: operator(*arguments[:-1], *arguments[-1])


def _fake_loss(source: Tensor, target: Tensor, *formula: Any) -> list[Tensor]:
    normalizer = source.new_empty((*target.shape, layout.NORMALIZER), dtype=torch.float32)
    entropy = [normalizer.new_empty(target.shape)] if Formula(*formula).entropy else []
    return [normalizer.new_empty(target.shape), normalizer, *entropy]


def _fake_statistics(logits: Tensor, target: Tensor, *_: Any) -> Tensor:
    return logits.new_empty((*target.shape, layout.STATISTICS), dtype=torch.float32)


def _fake_gradient(logits: Tensor, *_: Any) -> Tensor:
    return logits.new_empty(logits.shape)


_INPUTS = "Tensor logits, Tensor target"

whole_loss = _operator("whole_loss", _launch.whole_loss, _INPUTS, "Tensor[]", _fake_loss)
shard_statistics = _operator(
    "shard_statistics", _launch.shard_statistics, _INPUTS, "Tensor", _fake_statistics
)
combined_loss = _operator(
    "combined_loss",
    _launch.combined_loss,
    "Tensor statistics, Tensor target",
    "Tensor[]",
    _fake_loss,
)
gradient = _operator(
    "gradient",
    lambda *arguments: _launch.gradient_into(*arguments, overwrite=False),
    f"{_INPUTS}, Tensor normalizer, Tensor upstream, Tensor? entropy_upstream",
    "Tensor",
    _fake_gradient,
)
