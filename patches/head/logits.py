"""What travels from the output layer to the loss in place of the logits."""

from typing import Any, NoReturn

import torch
from torch import Tensor

from ..._engine import PatchError


class Deferred:
    """It answers what Megatron asks of logits on the way, and raises at anything else."""

    def __init__(self, hidden: Tensor, weight: Tensor, sequence_parallel: bool) -> None:
        self.hidden, self.weight, self.sequence_parallel = hidden, weight, sequence_parallel
        self.scale: float | None = None
        self.peaks: Tensor | None = None  # each token's largest logit and its column

    def __mul__(self, factor: float) -> "Deferred":
        """muP's output scale."""
        scaled = Deferred(self.hidden, self.weight, self.sequence_parallel)
        scaled.scale = float(factor) * (1.0 if self.scale is None else self.scale)
        return scaled

    def size(self, dim: int) -> int:
        return len(self.weight) if dim == -1 else _refuse("size")

    def max(self, dim: int) -> tuple[Tensor, Tensor]:
        if self.peaks is None or dim != -1:
            _refuse("max")
        return self.peaks[..., 0].contiguous(), self.peaks[..., 1].long()

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is not torch.argmax:
            _refuse(function.__name__)
        return cls.max(*args, **kwargs or {})[1]

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("__"):  # Python and torch probe for these
            raise AttributeError(name)
        _refuse(name)


def _refuse(use: str) -> NoReturn:
    raise PatchError(
        f"The model asked its logits for {use!r}, but mega_adapt's fused head never makes them "
        "whole. Raise MEGA_ADAPT_HEAD_MEMORY_MIB, or set MEGA_ADAPT_DISABLE=head."
    )
