"""The router's losses weigh the same however a microbatch is split. Releases to 0.18 need this.

With `calculate_per_token_loss` they are multiplied by a count of tokens, which those releases take
from this rank alone. Their gradients are then too small by the tensor and context-parallel sizes.
"""

import inspect
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from ..._engine import Record
from .._megatron.overrides import overriding


def counting_every_rank(original: Callable[..., Any], record: Record) -> Callable[..., Any]:
    stock = inspect.unwrap(original)
    if "num_tokens" not in stock.__code__.co_varnames:  # the repair renamed it
        return original

    def attach(self: Any, *args: Any, **kwargs: Any) -> Any:
        ranks = self.tp_cp_group.size() if self.calculate_per_token_loss else 1
        if ranks == 1 or not record.takes():
            return original(self, *args, **kwargs)
        scaler = stock.__globals__["MoEAuxLossAutoScaler"]
        scaled = SimpleNamespace(apply=lambda output, loss: scaler.apply(output, loss * ranks))
        with overriding(stock.__globals__, MoEAuxLossAutoScaler=scaled):
            return original(self, *args, **kwargs)

    return attach
