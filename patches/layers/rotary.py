"""Megatron's unfused rotary positions, as one kernel that never waits for the GPU."""

from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from torch import Tensor

from ..._engine import Record
from ...kernels.layers.options import Rotation
from ...ops.layers.rotary import angles_by_token, rotate, rotate_packed, why_no_rotation
from ...ops.layers.support import why_unsupported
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


def angles_of_a_packed_row(layer: Any, x: Tensor, angles: Tensor, packing: Any) -> Tensor | None:
    """With these, the row is rotated like one that is not packed. None if it is no simple case."""
    config = layer.config
    if packing.qkv_format != "thd" or x.size(1) != 1 or why_unsupported(x, angles):
        return None
    if config.context_parallel_size > 1 or packing.cp_group is not None:
        return None
    padded = packing.cu_seqlens_q_padded, packing.cu_seqlens_kv_padded
    offsets = packing.cu_seqlens_q if padded[0] is None else padded[0]
    of_keys = packing.cu_seqlens_kv if padded[1] is None else padded[1]
    if offsets is None or offsets is not of_keys or _why_no_offsets(angles, offsets):
        return None
    tokens = x.size(0) * (config.tensor_model_parallel_size if config.sequence_parallel else 1)
    # A table that is longer than any document, or as long as the row, may be meant by token.
    longest = packing.max_seqlen_q
    if not (isinstance(longest, int) and angles.size(0) == longest < tokens):
        return None
    return angles_by_token(angles, offsets, tokens)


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
    return "the call has no cp_group" if group is None else _why_no_offsets(t, cu_seqlens)


def _why_no_offsets(t: Tensor, cu_seqlens: Tensor) -> str | None:
    if cu_seqlens.device != t.device or cu_seqlens.dim() != 1 or cu_seqlens.numel() < 2:
        return "cu_seqlens is not a list of offsets on the tensor's device"
    return None
