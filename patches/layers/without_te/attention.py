"""Transformer Engine's core attention: Megatron's own, with the mask read as it is read there."""

from typing import Any

import torch
from megatron.core.transformer.dot_product_attention import DotProductAttention
from megatron.core.transformer.enums import AttnMaskType
from torch import Tensor

from .module import StandIn


class TEDotProductAttention(StandIn, DotProductAttention):
    follows_mask_type = True  # the `attention` feature then reads masks as Transformer Engine does
    num_attention_heads_per_partition: int

    def __init__(
        self,
        config: Any,
        layer_number: int,
        attn_mask_type: AttnMaskType,
        attention_type: str,
        attention_dropout: float | None = None,
        softmax_scale: float | None = None,
        k_channels: int | None = None,
        v_channels: int | None = None,
        **options: Any,
    ) -> None:
        if softmax_scale is None and k_channels:
            softmax_scale = k_channels**-0.5
        super().__init__(
            config,
            layer_number,
            attn_mask_type,
            attention_type,
            attention_dropout,
            softmax_scale,
            **options,
        )
        if v_channels:
            self.hidden_size_per_partition = v_channels * self.num_attention_heads_per_partition
        if isinstance(self.softmax_offset, torch.nn.Parameter):
            torch.nn.init.zeros_(self.softmax_offset)

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: Any,
        attn_mask_type: AttnMaskType | None = None,
        *args: Any,
        **options: Any,
    ) -> Any:
        if (attn_mask_type or self.attn_mask_type) is AttnMaskType.causal:
            attention_mask = None  # so that stock ignores it too, where `attention` is off
        return super().forward(query, key, value, attention_mask, attn_mask_type, *args, **options)
