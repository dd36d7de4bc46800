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
    weights = probabilities(scores_of(query, key, scale, bias, softcap), mask, sinks)
    return weighted_sum(torch.dropout(weights.to(value.dtype), dropout, True), value)


def scores_of(
    query: Tensor, key: Tensor, scale: float, bias: Tensor | None, softcap: float = 0.0
) -> Tensor:
    """[batch, heads, queries, keys], in fp32 at least."""
    key = key.repeat_interleave(query.size(2) // key.size(2), 2)
    scores = torch.einsum("qbhd,kbhd->bhqk", query * scale, key)
    scores = scores.to(torch.promote_types(scores.dtype, torch.float32))
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
    return scores if bias is None else scores + bias


def probabilities(scores: Tensor, mask: Mask, sinks: Tensor | None) -> Tensor:
    scores = scores.masked_fill(mask.as_tensor(), _HIDDEN_SCORE)
    if sinks is not None:
        scores = torch.cat([scores, sinks[:, None, None].expand(*scores.shape[:3], 1)], -1)
    return scores.softmax(-1)[..., : mask.keys]


def weighted_sum(weights: Tensor, value: Tensor) -> Tensor:
    value = value.repeat_interleave(weights.size(1) // value.size(2), 2)
    return torch.einsum("bhqk,kbhd->qbhd", weights, value)
