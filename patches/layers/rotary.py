"""Megatron's unfused rotary positions, as one kernel that never waits for the GPU."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from ..._engine import Record
from ...kernels.layers.options import Rotation
from ...ops.layers.rotary import rotate, rotate_packed, why_no_rotation
from . import verifying
from .serving import is_traced, serves


def _why_stock(t: Tensor, dimensions: int, surplus: tuple[Any, ...], others: Any) -> str | None:
    if surplus:
        return "the call gives its options by position"
    for name, value in others.items():  # latent attention's orders, and inverse rotation
        if value not in (None, False):
            return f"the call sets {name}, which we do not implement"
    return None if t.dim() == dimensions else f"the tensor has {t.dim()} dimensions"


def in_rows(original: Callable[..., Any], record: Record) -> Callable[..., Any]:
    def _apply_rotary_pos_emb_bshd(t: Tensor, freqs: Tensor, *surplus: Any, **options: Any) -> Any:
        if not is_traced(record):
            others = dict(options)
            rotation = _take_rotation(others)
            reason = _why_stock(t, 4, surplus, others)
            if serves(record, reason or why_no_rotation(t, freqs, (*t.shape[:2], t.size(3)))):
                verifying.check(
                    record,
                    rotate,
                    lambda x, *_: original(x, freqs, **options),
                    [t],
                    freqs,
                    rotation,
                )
                return rotate(t, freqs, rotation)
        return original(t, freqs, *surplus, **options)

    return _apply_rotary_pos_emb_bshd


def packed(original: Callable[..., Any], record: Record) -> Callable[..., Any]:
    def _apply_rotary_pos_emb_thd(
        t: Tensor, cu_seqlens: Tensor, freqs: Tensor, *surplus: Any, **options: Any
    ) -> Any:
        if not is_traced(record):
            others, rows = dict(options), freqs.size(0)
            rotation, group = _take_rotation(others), others.pop("cp_group", None)
            longest = others.pop("max_seqlen", None)
            reason = _why_stock(t, 3, surplus, others) or _why_not_packed(t, cu_seqlens, group)
            if serves(record, reason or why_no_rotation(t, freqs, (rows, 1, t.size(2)))):
                # Megatron's rule: a longer table has a row for each token, as in multimodal rope.
                running = None if longest is None else bool(rows > longest)
                return rotate_packed(
                    t, freqs, rotation, cu_seqlens, group.size(), group.rank(), running
                )
        return original(t, cu_seqlens, freqs, *surplus, **options)

    return _apply_rotary_pos_emb_thd


def _take_rotation(options: dict[str, Any]) -> Rotation:
    interleaved, scale = options.pop("rotary_interleaved", False), options.pop("mscale", 1.0)
    return Rotation(bool(interleaved), float(scale))


def _why_not_packed(t: Tensor, cu_seqlens: Tensor, group: Any) -> str | None:
    if group is None:
        return "the call has no cp_group"
    if cu_seqlens.device != t.device or cu_seqlens.dim() != 1 or cu_seqlens.numel() < 2:
        return "cu_seqlens is not a list of offsets on the tensor's device"
    return None
