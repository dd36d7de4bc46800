"""A router's fp32 logits from bf16 tokens and weights, with no fp32 copy of the tokens.

The product of two bf16 numbers is exact in fp32, so forward is one GEMM that sums in fp32.
Backward writes the fp32 gradient as the sum of two bf16 halves. They keep 16 of its bits, where
Transformer Engine's TF32 keeps 11.
"""

from typing import Any

import torch
from torch import Tensor

from ...kernels.internals import bare_apply

# Early builds of torch 2.8, which some containers hold, lack it.
HAS_OUT_DTYPE = "dtype" in torch.ops.aten.mm.overloads()


def _in_fp32(left: Tensor, right: Tensor) -> Tensor:
    if left.is_cuda:
        return torch.mm(left, right, out_dtype=torch.float32)
    return left.float() @ right.float()


class LogitsFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tokens: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(tokens, weight)
        logits = _in_fp32(tokens.flatten(0, -2), weight.t())
        if bias is not None:
            logits += bias
        return logits.view(*tokens.shape[:-1], len(weight))

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Any:
        (tokens, weight), needed = ctx.saved_tensors, ctx.needs_input_grad
        upstream, flat = upstream.flatten(0, -2), tokens.flatten(0, -2)
        d_tokens = d_weight = None
        if torch.is_grad_enabled():  # under `create_graph`
            d_tokens = (upstream @ weight.float()).view_as(tokens)
            d_weight = upstream.t() @ flat.float()
        else:
            halves = weight.new_empty((len(upstream), 2 * len(weight)))
            high, low = halves.chunk(2, 1)
            torch.sub(upstream, high.copy_(upstream), out=low)
            if needed[0]:
                d_tokens = torch.mm(halves, torch.cat((weight, weight))).view_as(tokens)
            if needed[1]:
                d_weight = torch.empty_like(weight)
                torch.add(*_in_fp32(halves.t(), flat).chunk(2), out=d_weight)
        return d_tokens, d_weight, upstream.sum(0) if needed[2] else None


fp32_logits = bare_apply(LogitsFunction)
