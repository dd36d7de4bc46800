"""Transformer Engine's core attention: Megatron's own, with the mask read as it is read there."""

import copy
from typing import Any

import torch
import torch.distributed as dist
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.parallel_state import get_context_parallel_group
from megatron.core.transformer.dot_product_attention import DotProductAttention
from megatron.core.transformer.enums import AttnMaskType
from torch import Tensor

from .._megatron.overrides import overriding
from .._megatron.refusal import refuse
from .module import StandIn


class TEDotProductAttention(StandIn, DotProductAttention):
    follows_mask_type = True  # the `attention` feature then reads masks as Transformer Engine does
    config: Any
    scale_mask_softmax: Any
    num_attention_heads_per_partition: int
    qkv_format = "sbhd"
    cp_stream = None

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
        num_splits: int | None = None,  # it and the next choose kernels and collectives
        cp_comm_type: str | None = "p2p",
        pg_collection: Any = None,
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
            cp_comm_type=cp_comm_type,
            pg_collection=pg_collection,
        )
        if v_channels:
            self.hidden_size_per_partition = v_channels * self.num_attention_heads_per_partition
        if isinstance(self.softmax_offset, torch.nn.Parameter):
            torch.nn.init.zeros_(self.softmax_offset)
        self.num_splits, self.cp_comm_type = num_splits, cp_comm_type
        self.__dict__.update(softmax_type=config.softmax_type)
        self.cp_group = None
        if config.context_parallel_size > 1:
            self.cp_group = getattr(pg_collection, "cp", None) or get_context_parallel_group()
        self._first_cp_group = self.cp_group

    @property
    def window_size(self) -> Any:
        unbounded = (-1, 0) if "causal" in str(self.attn_mask_type) else (-1, -1)
        return self.scale_mask_softmax.window_size or unbounded

    @window_size.setter
    def window_size(self, sides: Any) -> None:
        is_bounded = sides is not None and tuple(sides) not in ((-1, 0), (-1, -1))
        self.scale_mask_softmax.window_size = tuple(sides) if is_bounded else None

    def set_context_parallel_group(
        self,
        cp_group: Any,
        cp_global_ranks: Any,
        cp_stream: Any,
        cp_comm_type: str = "p2p",
        load_balancing_strategy: Any = None,
    ) -> None:
        refuse(load_balancing_strategy=load_balancing_strategy is not None)
        self.cp_group, self.cp_comm_type = cp_group, cp_comm_type

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: Any,
        attn_mask_type: AttnMaskType | None = None,
        attention_bias: Tensor | None = None,
        packed_seq_params: Any = None,
        num_splits: int | None = None,
        bf16_backward: bool | None = None,  # it acts only under fp8
    ) -> Any:
        kind, packing = attn_mask_type or self.attn_mask_type, packed_seq_params
        if self.cp_group is not self._first_cp_group:
            packing = self._with_our_group(packing)
        is_causal = kind in (AttnMaskType.causal, AttnMaskType.causal_bottom_right)
        if is_causal and attention_mask is not None and self._obeys_masks(query, packing):
            if self.cp_group is not None or packing is not None:  # positions are not in order here
                kind = AttnMaskType.padding_causal
            else:
                # All in one tensor: stock, where `attention` is off, would obey only one of them.
                whole = torch.logical_or(attention_mask, self._out_of_sight(query, key, kind))
                with overriding(self.scale_mask_softmax, window_size=None):
                    kind = AttnMaskType.arbitrary
                    return super().forward(query, key, value, whole, kind, attention_bias)
        elif is_causal or kind is AttnMaskType.no_mask:
            attention_mask = None  # so that stock ignores it too
        return super().forward(query, key, value, attention_mask, kind, attention_bias, packing)

    def _obeys_masks(self, query: Tensor, packing: Any) -> bool:
        """Of Transformer Engine's backends only the unfused one does. No other takes fp32."""
        if packing is not None and packing.cu_seqlens_q is not None:
            return False
        backend = getattr(self.config.attention_backend, "name", self.config.attention_backend)
        return backend == "unfused" or (backend == "auto" and query.dtype == torch.float32)

    def _out_of_sight(self, query: Tensor, key: Tensor, kind: AttnMaskType) -> Tensor:
        queries, keys, left = len(query), len(key), self.window_size[0]
        diagonal = keys - queries if kind is AttnMaskType.causal_bottom_right else 0
        seen = torch.ones(queries, keys, dtype=torch.bool, device=query.device).tril_(diagonal)
        return ~(seen if left < 0 else seen.triu_(diagonal - left))

    def _with_our_group(self, packing: Any) -> Any:
        """`cp_group` was changed, as for an evaluation. A microbatch's own group still wins."""
        refuse(**{"a list of groups as cp_group": isinstance(self.cp_group, list)})
        if packing is not None and packing.local_cp_size is not None:
            return packing
        packing = copy.copy(packing) or PackedSeqParams()
        packing.cp_group = self.cp_group
        packing.local_cp_size = 1 if self.cp_group is None else dist.get_world_size(self.cp_group)
        return packing
