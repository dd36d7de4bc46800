"""Our kernel in the place of Transformer Engine's, for the one kind of call where it is faster.

That is a causal, packed row with heads of 64, on Hopper. No collective is made on either side.
"""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..._engine import NotNeeded, Record
from ...ops._device import why_unsupported
from ...ops.attention import tiled, unfused
from ...ops.attention.fused import attention
from ...ops.attention.masks import CAUSAL, Mask
from .._megatron import bypass, verify
from .._megatron.modes import is_in_fp8_autocast, is_traced
from .._megatron.options import why_other_base, why_unserved
from . import reuse
from .call import documents_in

_HEAD_SIZE, _VERIFIED_TOKENS = 64, 4096
_BACKENDS = "fused_attention", "flash_attention", "unfused_attention"
# The attributes that we read, or that change no result. Any other that is set needs the module.
_SERVED = frozenset(
    """
    attention_type attn_mask_type attention_cp_layout layer_number softmax_scale softmax_type
    training window_size flash_attention fused_attention unfused_attention

    _custom_dpa_local_recipes_cache _custom_dpa_local_recipes_cache_key activation_dtype
    attention_dropout cp_comm_type cp_global_ranks cp_group cp_stream current_max_attn_logits
    deterministic fp8_meta get_rng_state_tracker hidden_size_per_attention_head_k
    hidden_size_per_attention_head_v kept_packed_seq_params load_balancing_strategy logger name
    num_gqa_groups_per_partition qkv_format quantizers rng_states_tracker sequence_parallel
    te_forward_mask_type tp_group tp_group_initialized tp_size
    """.split()  # noqa: SIM905
)
_NEED_TE = "fp8", "fp4", "cpu_offloading", "fine_grained_activation_offloading"


def where_faster(original: Callable[..., Tensor], record: Record) -> Callable[..., Tensor]:
    def forward(
        self: Any, query: Tensor, key: Tensor, value: Tensor, *args: Any, **call: Any
    ) -> Any:
        if is_traced(record) or not record.takes(_why_tes(original, self, query, args, call)):
            return original(self, query, key, value, *args, **call)
        interleaved = bool(self.config.virtual_pipeline_model_parallel_size)
        once, tokens = reuse.in_layer(self.layer_number, interleaved), len(query)
        documents = documents_in(call["packed_seq_params"], tokens, once)
        mask = once(Mask, tokens, tokens, CAUSAL, None, documents, query.dtype, query.device)
        heads = query[:, None], key[:, None], value[:, None]
        output = attention(*heads, mask, scale := self.fused_attention.softmax_scale)
        reuse.until_the_pass_ends(output, self.layer_number == self.config.num_layers)
        if verify.is_due(record, self):
            _verify(record, heads, mask, scale)
        return output.flatten(1).contiguous()

    return forward


def _why_tes(original: Any, module: Any, query: Tensor, args: Any, call: Any) -> str | None:
    if not (len(args) == 1 and _is_our_kind(module, query, **call)) or _has_flash_attention_3():
        return NotNeeded("Transformer Engine's kernel is as fast for this call")
    return (
        why_other_base(module, ("TEDotProductAttention",))
        or why_unsupported(query)
        or why_unserved(module, _SERVED, original)
        or bypass.why_not_modules([getattr(module, name) for name in _BACKENDS])
    )


def _is_our_kind(
    module: Any,
    query: Tensor,
    attn_mask_type: Any = None,
    packed_seq_params: Any = None,
    **more: Any,
) -> bool:
    packing, config = packed_seq_params, module.config
    if packing is None or packing.qkv_format != "thd" or any(v is not None for v in more.values()):
        return False
    # It writes zeros for padding between documents, which an MoE layer's losses would see.
    starts = packing.cu_seqlens_kv, packing.cu_seqlens_q_padded, packing.cu_seqlens_kv_padded
    is_dense = all(each is None or each is packing.cu_seqlens_q for each in starts)
    groups = module.cp_group, getattr(packing, "cp_group", None)
    return (
        (is_dense and packing.cu_seqlens_q is not None and groups == (None, None))
        and getattr(attn_mask_type, "name", None) in ("causal", "padding_causal")
        and (module.attention_type, module.window_size) == ("self", (-1, 0))
        and getattr(module, "softmax_type", "vanilla") == "vanilla"
        and not (module.training and module.attention_dropout)
        and module.hidden_size_per_attention_head_v == query.size(-1) == _HEAD_SIZE
        and query.dim() == 3
        and tiled.is_tuned_for(query[:, None])
        and not (config.apply_query_key_layer_scaling or config.batch_invariant_mode)
        and not any(getattr(config, name, None) for name in _NEED_TE)
        and config.cuda_graph_impl == "none"
        and not is_in_fp8_autocast()
    )


def _has_flash_attention_3() -> bool:
    """Transformer Engine would then run that, which we have not been timed against."""
    backends = sys.modules.get("transformer_engine.pytorch.attention.dot_product_attention.utils")
    return bool(backends and backends.FlashAttentionUtils.v3_is_installed)


def _verify(record: Record, heads: Any, mask: Mask, scale: float) -> None:
    """The last head of the row's first tokens, against the plain formula in fp32."""
    assert mask.documents is not None
    tokens = min(mask.keys, _VERIFIED_TOKENS)
    documents = type(mask.documents)(mask.documents.bounds.clamp(max=tokens), tokens)
    cut = Mask(tokens, tokens, CAUSAL, None, documents, mask.dtype, mask.device)
    wide = Mask(tokens, tokens, CAUSAL, None, documents, torch.float32, mask.device)
    verify.compare(
        record,
        lambda q, k, v: attention(q, k, v, cut, scale),
        lambda q, k, v: unfused.attention(q.float(), k.float(), v.float(), wide, scale),
        [each[:tokens, :, -1:] for each in heads],
        ("outputs", "gradients"),
        cancelling=True,
    )
