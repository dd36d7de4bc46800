"""Megatron's unfused rotary positions, as one kernel that never waits for the GPU."""

from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from torch import Tensor

from ..._engine import Record
from ...kernels.layers.options import Rotation
from ...ops.layers.rotary import rotate, rotate_packed, why_no_rotation
from .._megatron.bypass import why_not_body
from . import verifying
from .serving import is_traced, serves

_LATENT = ("mla_rotary_interleaved", "multi_latent_attention")  # the second is its older name
_SERVED = ("rotary_interleaved", "mscale", "cp_group", "max_seqlen", *_LATENT)


def in_rows(original: Callable[..., Any], record: Record) -> Callable[..., Any]:
    def ours(t: Tensor, freqs: Tensor, **options: Any) -> Tensor:
        return rotate(_in_order(t, options), freqs, _rotation(options))

    def _apply_rotary_pos_emb_bshd(t: Tensor, freqs: Tensor, *surplus: Any, **options: Any) -> Any:
        if is_traced(record) or not serves(
            record,
            _why_stock(t, 4, freqs, surplus, options)
            or why_not_body(original)
            or why_no_rotation(t, freqs, (*t.shape[:2], t.size(3))),
        ):
            return original(t, freqs, *surplus, **options)
        verifying.check(record, ours, original, [t], freqs, **options)
        return ours(t, freqs, **options)

    return _apply_rotary_pos_emb_bshd


def packed(original: Callable[..., Any], record: Record) -> Callable[..., Any]:
    def _apply_rotary_pos_emb_thd(
        t: Tensor, cu_seqlens: Tensor, freqs: Tensor, *surplus: Any, **options: Any
    ) -> Any:
        group: Any = options.get("cp_group")
        if is_traced(record) or not serves(
            record,
            _why_stock(t, 3, freqs, surplus, options)
            or why_not_body(original)
            or _why_not_packed(t, cu_seqlens, group)
            or why_no_rotation(t, freqs, (freqs.size(0), 1, t.size(2))),
        ):
            return original(t, cu_seqlens, freqs, *surplus, **options)
        # A longer table has a row for each token. `upstream_fixes` makes that hold for mrope.
        longest = options.get("max_seqlen")
        running = None if longest is None else bool(freqs.size(0) > longest)
        documents = cu_seqlens, dist.get_world_size(group), dist.get_rank(group), running
        return rotate_packed(_in_order(t, options), freqs, _rotation(options), *documents)

    return _apply_rotary_pos_emb_thd


def _rotation(options: dict[str, Any]) -> Rotation:
    return Rotation(bool(options.get("rotary_interleaved")), float(options.get("mscale", 1.0)))


def _in_order(t: Tensor, options: dict[str, Any]) -> Tensor:
    """Latent attention moves the even columns in front of the odd ones."""
    return t.unflatten(-1, (-1, 2)).mT.flatten(-2) if any(map(options.get, _LATENT)) else t


def _why_stock(
    t: Tensor, dimensions: int, freqs: Tensor, surplus: tuple[Any, ...], options: dict[str, Any]
) -> str | None:
    if surplus:
        return "the call gives its options by position"
    for name, value in options.items():
        if name not in _SERVED and value is not None and value is not False:
            return f"the call sets {name}, which we do not implement"
    if any(map(options.get, _LATENT)) and freqs.size(-1) != t.size(-1):
        return "latent attention rotates a part of a head"
    return None if t.dim() == dimensions else f"the tensor has {t.dim()} dimensions"


def _why_not_packed(t: Tensor, cu_seqlens: Tensor, group: Any) -> str | None:
    if group is None:
        return "the call has no cp_group"
    if cu_seqlens.device != t.device or cu_seqlens.dim() != 1 or cu_seqlens.numel() < 2:
        return "cu_seqlens is not a list of offsets on the tensor's device"
    return None
