"""ms-swift swaps Megatron's unfused RoPE for its own in every layer, to scale it."""

import contextlib
from collections.abc import Callable
from typing import Any

from ..._engine import Record
from .._megatron import bypass
from .._megatron.modes import megatron


def unless_it_is_the_same(original: Callable[..., Any], record: Record) -> Callable[..., Any]:
    def _patch_apply_rotary_pos_emb(self: Any) -> Any:
        if self.config.apply_rope_fusion or not record.takes(_why_another(self)):
            return original(self)
        return contextlib.nullcontext()

    return _patch_apply_rotary_pos_emb


def _why_another(layer: Any) -> str | None:
    config = layer.config
    if config.attention_scaling != 1 or getattr(config, "yarn_rotary_scaling_factor", None):
        return "ms-swift scales its rotary positions itself"
    # Its version ignores the caller's scale, and the user's patch of Megatron's.
    rope = megatron("models.common.embeddings.rope_utils")
    return bypass.why_other_class(layer.self_attention, ("SelfAttention",)) or bypass.why_not(
        rope, "_apply_rotary_pos_emb_bshd"
    )
