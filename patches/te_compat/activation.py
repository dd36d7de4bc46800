"""Transformer Engine's activations. Its GELU is always the tanh formula."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

_FUNCTIONS = {F.gelu: partial(F.gelu, approximate="tanh"), F.silu: F.silu, F.relu: F.relu}


class TEActivationOp(torch.nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        self.function: Any = _FUNCTIONS[config.activation_func]  # the config allows no other
        self.gated = config.gated_linear_unit

    def forward(self, x: Tensor) -> Any:
        if not self.gated:
            return self.function(x)
        gate, up = x.chunk(2, -1)
        return self.function(gate) * up
