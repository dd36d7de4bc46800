"""Frozen weights with a small adapter beside each of them. A layer's experts share theirs."""

from typing import Any

import torch
from torch import Tensor

RANK = 16


class Adapted(torch.nn.Module):
    """As in Megatron-Bridge, the adapter of a layer with a norm in it reads that norm's output."""

    def __init__(self, linear: Any) -> None:
        super().__init__()
        self.linear, self.has_norm = linear, hasattr(linear, "layer_norm_weight")
        if self.has_norm:
            linear.return_layernorm_output = True
        weight = linear.weight0 if hasattr(linear, "num_gemms") else linear.weight
        (outputs, inputs), like = weight.shape, {"device": weight.device, "dtype": weight.dtype}
        self.down = torch.nn.Linear(inputs, RANK, bias=False, **like)
        self.up = torch.nn.Linear(RANK, outputs, bias=False, **like)

    def forward(self, x: Tensor, *tokens_per_expert: Any) -> tuple[Tensor, None]:
        output, _ = self.linear(x, *tokens_per_expert)  # the models have no biases
        if self.has_norm:
            output, x = output
        return output + self.up(self.down(x)), None


def adapt(gpt: Any) -> None:
    gpt.requires_grad_(False)
    for layer in gpt.decoder.layers:
        attention, mlp = layer.self_attention, getattr(layer.mlp, "experts", layer.mlp)
        attention.linear_qkv = Adapted(attention.linear_qkv)
        attention.linear_proj = Adapted(attention.linear_proj)
        mlp.linear_fc1, mlp.linear_fc2 = Adapted(mlp.linear_fc1), Adapted(mlp.linear_fc2)
    # Without it, stock recomputes nothing, and no adapter gets a gradient.
    gpt.embedding.register_forward_hook(lambda _, __, output: output.requires_grad_())
