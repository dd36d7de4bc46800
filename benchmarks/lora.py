"""The LoRA recipe: packed rows, and frozen weights with a small adapter beside each of them."""

import itertools
import random
from typing import Any

import torch
from megatron.core.packed_seq_params import PackedSeqParams
from torch import Tensor

RANK = 16
RECOMPUTATION = {
    "recompute_granularity": "full",
    "recompute_method": "uniform",
    "recompute_num_layers": 1,
}


class Adapted(torch.nn.Module):
    """As in Megatron-Bridge, the adapter of a layer with a norm in it reads that norm's output."""

    def __init__(self, linear: Any) -> None:
        super().__init__()
        self.linear, self.has_norm = linear, hasattr(linear, "layer_norm_weight")
        if self.has_norm:
            linear.return_layernorm_output = True
        outputs, inputs = linear.weight.shape
        like = {"device": linear.weight.device, "dtype": linear.weight.dtype}
        self.down = torch.nn.Linear(inputs, RANK, bias=False, **like)
        self.up = torch.nn.Linear(RANK, outputs, bias=False, **like)

    def forward(self, x: Tensor) -> tuple[Tensor, None]:
        output, _ = self.linear(x)  # the models have no biases
        if self.has_norm:
            output, x = output
        return output + self.up(self.down(x)), None


def adapt(gpt: Any) -> None:
    gpt.requires_grad_(False)
    for layer in gpt.decoder.layers:
        attention, mlp = layer.self_attention, layer.mlp
        attention.linear_qkv = Adapted(attention.linear_qkv)
        attention.linear_proj = Adapted(attention.linear_proj)
        mlp.linear_fc1, mlp.linear_fc2 = Adapted(mlp.linear_fc1), Adapted(mlp.linear_fc2)
    # Without it, stock recomputes nothing, and no adapter gets a gradient.
    gpt.embedding.register_forward_hook(lambda _, __, output: output.requires_grad_())


def packing(tokens: int, seed: int) -> PackedSeqParams:
    """Documents of log-normal lengths, none longer than a quarter of the row."""
    draw, lengths = random.Random(seed), list[int]()
    while left := tokens - sum(lengths):
        lengths.append(min(round(draw.lognormvariate(7, 0.8)), tokens // 4, left))
    offsets = torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32).cuda()
    longest = max(lengths)
    return PackedSeqParams("thd", offsets, offsets, max_seqlen_q=longest, max_seqlen_kv=longest)
