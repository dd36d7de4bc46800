"""Compares a fused call, and its backward, with stock's in fp32 on the last head of the last row.

Stock stores its scores, so a whole call may not fit. Dropout is off on both sides.
"""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..._engine import Record
from ...ops.attention.fused import attention
from ...ops.attention.masks import Mask
from .._megatron import verify
from .._megatron.difference import norm_difference, tolerance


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
    twin, hidden = _with_one_head(module, inputs[2].size(3), sinks), mask.as_tensor()[-1:, -1:]

    def ours(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        return _last(attention(query, key, value, mask, scale, sinks=sinks)).flatten(2)

    def theirs(*whole: Tensor) -> Tensor:
        with torch.autocast(whole[0].device.type, enabled=False):
            return stock(twin, *(_last(each).float() for each in whole), hidden)

    # The gradients of the queries and keys cancel where a softmax is nearly one-hot.
    if torch.is_grad_enabled():
        return verify.compare(
            record, ours, theirs, inputs, ("outputs", "gradients"), cancelling=True
        )
    found = ours(*inputs)
    verify.judge(record, "outputs", norm_difference(found, theirs(*inputs)), tolerance(found.dtype))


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
