"""The `sequence_parallel` feature: torch's norms under sequence parallelism.

A norm works token by token, so each rank can normalise its own tokens. Megatron then sums the
gradients of marked parameters over the tensor-parallel group, as it does for Apex's norms.
"""

import copy
from collections.abc import Callable
from typing import Any

from .._engine import Feature, Patch, Record


def _marking_parameters(original: Callable[..., Any], record: Record) -> Callable[..., Any]:
    def __new__(cls: type, config: Any, *args: Any, **kwargs: Any) -> Any:
        if not (config.sequence_parallel and record.takes()):
            return original(cls, config, *args, **kwargs)
        unsplit = copy.copy(config)
        unsplit.sequence_parallel = False
        norm = original(cls, unsplit, *args, **kwargs)
        for parameter in norm.parameters():
            parameter.sequence_parallel = True
        return norm

    return __new__


SEQUENCE_PARALLEL = Feature(
    "sequence_parallel",
    patches=(
        Patch(
            "WrappedTorchNorm.__new__",
            ("megatron.core.ops.norm.torch_norm", "megatron.core.transformer.torch_norm"),
            _marking_parameters,
            mode="watch",
        ),
    ),
)
