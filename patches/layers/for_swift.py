"""ms-swift wraps Megatron's RoPE, and swaps the unfused one in every layer, to scale it."""

import contextlib
from collections.abc import Callable
from typing import Any

from ..._engine import Record
from ..._engine.reach import TRANSPARENT
from .._megatron import bypass
from .._megatron.modes import megatron

_ROPE, _PACKED = "models.common.embeddings.rope_utils", "_apply_rotary_pos_emb_thd"


def noting_its_wrappers(original: Callable[[], None], record: Record) -> Callable[[], None]:
    """They change one case only, which is that of `has_angles_by_token`."""

    def _patch_mrope() -> None:
        rope = vars(megatron(_ROPE))
        before = {name: rope[name] for name in ("apply_rotary_pos_emb", _PACKED)}
        original()
        if record.enabled:  # not `takes`: this is an import, and no layer has run
            TRANSPARENT.update({rope[name]: inner for name, inner in before.items()})

    return _patch_mrope


def has_angles_by_token(config: Any, angles: int, tokens: int) -> bool:
    """ms-swift looks up a packed row's angles itself, unless Transformer Engine is to rotate it."""
    is_swifts = getattr(megatron(_ROPE), _PACKED) in TRANSPARENT
    return is_swifts and angles == tokens and not config.apply_rope_fusion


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
    rope = megatron(_ROPE)
    return bypass.why_other_class(layer.self_attention, ("SelfAttention",)) or bypass.why_not(
        rope, "_apply_rotary_pos_emb_bshd"
    )
