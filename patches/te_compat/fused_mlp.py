"""Transformer Engine's fused MLP: the separate layers, which have the same weights."""

from typing import Any

from megatron.core.transformer.mlp import MLP

from .flags import refuse_another_gelu


class TEFusedMLP(MLP):
    def __init__(self, config: Any, *args: Any, **kwargs: Any) -> None:
        refuse_another_gelu(config, "use_te_op_fuser")
        super().__init__(config, *args, **kwargs)
