"""Keeps a CUDA graph's warm-up passes out of the log.

Megatron does so only for a MoETransformerLayer, and GPT's MoE layers are plain TransformerLayers.
"""

from collections.abc import Callable
from typing import Any

from ..._engine import Record
from . import tracker


def without_warm_up(original: Callable[..., Any], record: Record) -> Callable[..., Any]:
    def create_fwd_graph(*args: Any, **kwargs: Any) -> Any:
        # An eager step has made the entries. The graph records into these very tensors.
        recorded = [entry["values"] for entry in tracker.current().values() if "values" in entry]
        kept = [values.clone() for values in recorded]
        result = original(*args, **kwargs)
        for values, earlier in zip(recorded, kept, strict=True):
            values.copy_(earlier)
        return result

    return create_fwd_graph
