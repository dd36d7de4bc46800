"""A layer that holds its number and does nothing."""

from typing import Any

import torch
from torch import Tensor


class NoopLayer(torch.nn.Module):
    self_attention = None  # Megatron's QK clipping looks at every layer's

    def __init__(
        self, config: Any, layer_number: int, offset: int, ends_idle_chunk: bool, **_: Any
    ) -> None:
        super().__init__()
        self.config, self.layer_number = config, offset + layer_number
        self.ends_idle_chunk = ends_idle_chunk

    def forward(
        self, hidden_states: Tensor, *_: Any, context: Tensor | None = None, **__: Any
    ) -> tuple[Tensor, Tensor | None]:
        # Schedules free a chunk's output, recomputation may shard its saved input, and CPU
        # offloading hooks each layer's output. None of them can be the very tensor that went in.
        config = self.config
        if self.ends_idle_chunk or config.recompute_granularity == "full" or config.cpu_offloading:
            hidden_states = hidden_states.clone()
        return hidden_states, context

    def sharded_state_dict(self, *_: Any, **__: Any) -> dict[str, Any]:
        return {}
