"""Compares a fused call, and its backward, with stock's in fp32 on the last head of the last row.

Stock stores its scores, so a whole call may not fit. Dropout is off on both sides.
"""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..._engine import Record, verification
from ...ops._difference import norm_difference, tolerance
from ...ops.attention.fused import attention
from ...ops.attention.masks import Mask


def compare(
    record: Record,
    stock: Callable[..., Tensor],
    module: Any,
    inputs: tuple[Tensor, Tensor, Tensor],
    mask: Mask,
    scale: float,
    sinks: Tensor | None,
) -> None:
    if not inputs[0].numel():
        return
    sinks = None if sinks is None else sinks.detach()
    differentiable = torch.is_grad_enabled()
    query, key, value = (tensor.detach().requires_grad_(differentiable) for tensor in inputs)
    in_fp32 = [_last(t).detach().float().requires_grad_(differentiable) for t in inputs]
    # Hooks of the caller's, such as checkpointing's, must not count these saved tensors.
    with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor):
        ours = _last(attention(query, key, value, mask, scale, sinks=sinks)).flatten(2)
        twin = _with_one_head(module, value.size(3), sinks)
        with torch.autocast(query.device.type, enabled=False):
            theirs = stock(twin, *in_fp32, mask.as_tensor()[-1:, -1:])
    allowed = tolerance(ours.dtype)
    verification.judge(record, "outputs", norm_difference(ours.float(), theirs).item(), allowed)
    if differentiable:
        generator = torch.Generator(ours.device).manual_seed(0)
        upstream = torch.empty_like(ours).normal_(generator=generator)
        found = [_last(g) for g in torch.autograd.grad(ours, (query, key, value), upstream)]
        wanted = torch.autograd.grad(theirs, in_fp32, upstream.float())
        # As one vector: those of the queries and keys cancel where a softmax is nearly one-hot.
        pair = (torch.cat([g.float().flatten() for g in each]) for each in (found, wanted))
        verification.judge(record, "gradients", norm_difference(*pair).item(), 4 * allowed)


def _last(tensor: Tensor) -> Tensor:
    return tensor[:, -1:, -1:]


def _with_one_head(module: Any, value_size: int, sinks: Tensor | None) -> Any:
    softmax = copy.copy(module.scale_mask_softmax)
    softmax.input_in_float16, softmax.window_size = False, None  # the mask holds the window
    twin = copy.copy(module)
    vars(twin).update(
        num_attention_heads_per_partition=1,
        num_query_groups_per_partition=1,
        hidden_size_per_partition=value_size,
        softmax_offset=None if sinks is None else sinks[-1:].float(),
        scale_mask_softmax=softmax,
        attention_dropout=torch.nn.Identity(),
    )
    return twin
