"""Megatron's unfused rotary positions, as one kernel that never waits for the GPU."""

import functools
from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from torch import Tensor

from ..._engine import Record
from ...kernels.rope.options import Rotation
from ...ops._device import why_unsupported
from ...ops.rope import angles_by_token, rotate, rotate_packed, why_no_rotation
from .._megatron import verify
from .._megatron.bypass import why_not_body
from .for_swift import has_angles_by_token

_LATENT = ("mla_rotary_interleaved", "multi_latent_attention")  # the second is its older name
_SERVED = ("rotary_interleaved", "mscale", "cp_group", "max_seqlen", *_LATENT)


def in_rows(original: Callable[..., Any], record: Record) -> Callable[..., Any]:
    def ours(t: Tensor, freqs: Tensor, **options: Any) -> Tensor:
        return rotate(_in_order(t, options), freqs, _rotation(options))

    def _apply_rotary_pos_emb_bshd(t: Tensor, freqs: Tensor, *surplus: Any, **options: Any) -> Any:
        if not record.takes(
            _why_stock(t, 4, freqs, surplus, options)
            or why_not_body(original)
            or why_no_rotation(t, freqs, (*t.shape[:2], t.size(3))),
        ):
            return original(t, freqs, *surplus, **options)
        if verify.is_due(record):
            pair = (functools.partial(each, freqs=freqs, **options) for each in (ours, original))
            verify.compare(record, next(pair), next(pair), [t])
        return ours(t, freqs, **options)

    return _apply_rotary_pos_emb_bshd


def packed(original: Callable[..., Any], record: Record) -> Callable[..., Any]:
    def _apply_rotary_pos_emb_thd(
        t: Tensor, cu_seqlens: Tensor, freqs: Tensor, *surplus: Any, **options: Any
    ) -> Any:
        group: Any = options.get("cp_group")
        if not record.takes(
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


def has_simple_angles(attention: Any, x: Tensor, angles: Tensor | None, packing: Any) -> bool:
    """Whether `angles_of_a_packed_row` holds for this row, if it is packed."""
    if packing is None:
        return True
    if packing.qkv_format != "thd" or x.size(1) != 1 or packing.cp_group is not None:
        return False
    if angles is None:
        return True
    offsets, of_keys = _offsets(packing)
    if offsets is None or offsets is not of_keys or _why_no_offsets(angles, offsets):
        return False
    if attention.config.context_parallel_size > 1 or why_unsupported(x, angles):
        return False
    if has_angles_by_token(attention.config, len(angles), _tokens(attention, x)):
        return True
    # A table that is longer than any document, or as long as the row, may be meant by token.
    longest = packing.max_seqlen_q
    return isinstance(longest, int) and angles.size(0) == longest < _tokens(attention, x)


def angles_of_a_packed_row(attention: Any, x: Tensor, angles: Tensor, packing: Any) -> Tensor:
    """With these, the row is rotated like one that is not packed."""
    tokens = _tokens(attention, x)
    return (
        angles if len(angles) == tokens else angles_by_token(angles, _offsets(packing)[0], tokens)
    )


def _offsets(packing: Any) -> tuple[Any, Any]:
    queries, keys = packing.cu_seqlens_q_padded, packing.cu_seqlens_kv_padded
    return (
        packing.cu_seqlens_q if queries is None else queries,
        packing.cu_seqlens_kv if keys is None else keys,
    )


def _tokens(attention: Any, x: Tensor) -> int:
    config = attention.config
    return len(x) * (config.tensor_model_parallel_size if config.sequence_parallel else 1)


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
