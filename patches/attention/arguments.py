"""What the arguments of a call to core attention mean.

Megatron's local attention and Transformer Engine's read them differently. A subclass with
`follows_mask_type = True` stands in for the second.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ...ops.attention.masks import CAUSAL, FULL, Documents, Window, documents_of


def context_parallel_group(module: Any, packing: Any) -> dist.ProcessGroup | None:
    """None where this rank holds whole sequences. A microbatch may bring a group of its own."""
    if packing is not None and packing.cp_group is not None:
        return packing.cp_group if packing.cp_group.size() > 1 else None
    if module.config.context_parallel_size == 1 or (packing and packing.local_cp_size == 1):
        return None
    if (group := getattr(module.pg_collection, "cp", None)) is None:
        from megatron.core import parallel_state

        group = parallel_state.get_context_parallel_group()
    return group


def stock_window(module: Any, hidden: Any, queries: int) -> Window:
    """A window takes the place of causality, and so does a mask."""
    softmax = module.scale_mask_softmax
    if softmax.window_size is not None:
        return _configured_window(module)
    causal = softmax.attn_mask_type.name == "causal" and hidden is None and queries > 1
    return CAUSAL if causal else FULL


def window_of_type(module: Any, mask_type: str, queries: int, keys: int) -> Window:
    left, right = _configured_window(module)
    if "causal" not in mask_type:
        return left, right
    # These types put the first query, not the last, on the diagonal.
    shift = 0 if mask_type.endswith("bottom_right") else keys - queries
    return None if left is None else left + shift, -shift


def _configured_window(module: Any) -> Window:
    left, right = module.scale_mask_softmax.window_size or (-1, -1)
    return None if left < 0 else left, None if right < 0 else right


def mask_of_type(mask: Any, mask_type: str, packed: bool) -> Tensor | None:
    """Only the types that name a mask read it. Cross attention pads with (queries', keys')."""
    if packed or not (mask_type == "arbitrary" or mask_type.startswith("padding")):
        return None
    return mask[1] if isinstance(mask, tuple | list) else mask


def checked_mask(hidden: Any, batch: int, heads: int, queries: int, keys: int) -> Tensor:
    if not isinstance(hidden, Tensor) or hidden.dtype != torch.bool:
        raise TypeError(
            "attention_mask must be a bool tensor that is True where a key is hidden, not "
            f"{getattr(hidden, 'dtype', type(hidden).__name__)}."
        )
    whole, shape = (batch, heads, queries, keys), (1,) * (4 - hidden.dim()) + tuple(hidden.shape)
    if len(shape) > 4 or any(size not in (1, n) for size, n in zip(shape, whole, strict=True)):
        raise ValueError(
            f"attention_mask has the shape {tuple(hidden.shape)}, which does not broadcast to "
            f"[batch, heads, this rank's queries, all keys] = {whole}."
        )
    return hidden.view(shape)


def is_packed(packing: Any) -> bool:
    if packing is None or (packing.qkv_format in (None, "sbhd") and packing.cu_seqlens_q is None):
        return False
    if packing.qkv_format != "thd" or packing.cu_seqlens_q is None:
        raise ValueError(
            "Without Transformer Engine, packed_seq_params needs cu_seqlens_q and "
            f"qkv_format='thd'. Its qkv_format is {packing.qkv_format!r}."
        )
    return True


def storage_offsets(packing: Any) -> Tensor:
    padded = packing.cu_seqlens_q_padded
    return packing.cu_seqlens_q if padded is None else padded


def documents(
    module: Any, packing: Any, tokens: int, keys: int, once: Callable[..., Any]
) -> Documents:
    if module.attention_type == "cross" or tokens != keys:
        raise NotImplementedError(
            "Without Transformer Engine, packed_seq_params serves self-attention only. For cross "
            "attention, pass unpacked rows and an attention_mask."
        )
    longest = packing.max_seqlen_q
    # Reading it from a GPU would wait. Too large a bound only launches blocks that do nothing.
    if longest is None or (isinstance(longest, Tensor) and longest.is_cuda):
        longest = tokens
    offsets = packing.cu_seqlens_q, packing.cu_seqlens_q_padded
    return once(documents_of, *offsets, max(min(int(longest), tokens), 1), tokens)
