"""Experts that must run their own code, between our router and our dispatch."""

from typing import Any

import torch
from torch import Tensor

from ...ops.moe.sorting import combine_rows, gather_rows, gather_weights, sort_by_expert

_ROUTER_TYPES = {"fp32": torch.float32, "fp64": torch.float64}


def router_type(config: Any, hidden_states: Tensor) -> torch.dtype:
    """In which Megatron sends the weights, and sums the results of different ranks."""
    return _ROUTER_TYPES.get(config.moe_router_dtype, hidden_states.dtype)


class CalledExperts:
    def __init__(self, module: Any) -> None:
        self.module = module

    def __call__(
        self, tokens: Tensor, weights: Tensor, chosen: Tensor, rows: int | None = None
    ) -> Tensor:
        """The module gets the rows that Megatron's dispatchers would give it, in their order."""
        sorting = sort_by_expert(chosen, self.module.num_local_experts)
        sorted_rows, probs = gather_rows(tokens, sorting), gather_weights(weights, sorting)
        counts = sorting.counts.to("cpu", torch.int64)  # the module's GEMMs need them on the host
        if (count := int(counts.sum())) < len(sorted_rows):
            sorted_rows, probs = sorted_rows[:count], probs[:count]
        probs = probs.view(-1).to(router_type(self.module.config, tokens))
        output, _ = self.module(sorted_rows, counts, probs)
        return combine_rows(output, sorting)
