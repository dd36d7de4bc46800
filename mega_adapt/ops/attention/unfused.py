"""The formula itself, which stores its scores. It serves what no fused kernel does."""

import torch
from torch import Tensor

from .masks import Mask

_HIDDEN_SCORE = -10000.0  # Megatron's


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Mask,
    scale: float,
    dropout: float = 0.0,
    bias: Tensor | None = None,
    sinks: Tensor | None = None,
    softcap: float = 0.0,
) -> Tensor:
    key, value = (t.repeat_interleave(query.size(2) // key.size(2), 2) for t in (key, value))
    scores = torch.einsum("qbhd,kbhd->bhqk", query * scale, key)
    scores = scores.to(torch.promote_types(scores.dtype, torch.float32))
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
    if bias is not None:
        scores = scores + bias
    scores = scores.masked_fill(mask.as_tensor(), _HIDDEN_SCORE)
    if sinks is not None:
        scores = torch.cat([scores, sinks[:, None, None].expand(*scores.shape[:3], 1)], -1)
    weights = scores.softmax(-1)[..., : mask.keys].to(value.dtype)
    return torch.einsum("bhqk,kbhd->qbhd", torch.dropout(weights, dropout, True), value)
