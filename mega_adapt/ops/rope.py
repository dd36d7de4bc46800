"""Rotary positions. Angles are Megatron's: [positions, 1 or batch, 1, rotated width]."""

from typing import Any

import torch
from torch import Tensor

from ..kernels.internals import bare_apply
from ..kernels.norm.options import Norm
from ..kernels.rope.options import HeadNorms, Rotation
from ._device import kernels_for, kernels_of, why_unsupported


class RotateFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, angles: Tensor, positions: Tensor | None, options: Rotation
    ) -> Tensor:
        ctx.save_for_backward(angles, positions)
        ctx.options = options
        return kernels_of("rope", x).rotate(x, angles, positions, options, False)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        return (
            kernels_of("rope", dy).rotate(dy, *ctx.saved_tensors, ctx.options, True),
            None,
            None,
            None,
        )


class SplitQKVFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        joined: Tensor,
        queries: int,
        angles: Tensor | None,
        options: Rotation,
        # In this order DDP's hooks fire as in stock, so a rank that falls back keeps in step.
        key_weight: Any = None,
        query_weight: Any = None,
        norm: Norm | None = None,
    ) -> tuple[Tensor, Tensor, Tensor]:
        ctx.save_for_backward(angles, query_weight, key_weight, joined if norm else None)
        ctx.options, ctx.norm = options, norm
        norms = norm and HeadNorms(query_weight, key_weight, norm)
        return kernels_of("rope", joined).split_qkv(joined, queries, angles, options, norms)

    @staticmethod
    def backward(ctx: Any, query: Tensor, key: Tensor, value: Tensor) -> Any:
        angles, query_weight, key_weight, kept = ctx.saved_tensors
        norms = ctx.norm and HeadNorms(query_weight, key_weight, ctx.norm)
        join = kernels_of("rope", query).join_qkv
        joined, *of_weights = join(query, key, value, angles, ctx.options, norms, kept)
        return joined, None, None, None, *reversed(of_weights), None


_rotate, _split_qkv = bare_apply(RotateFunction), bare_apply(SplitQKVFunction)


def why_no_rotation(x: Tensor, angles: Tensor, shape: tuple[int, ...]) -> str | None:
    """`shape` is the sequence's length, the batch's size and a head's width."""
    if reason := why_unsupported(x, angles):
        return reason
    if angles.requires_grad:
        return "the angles are learned"
    length, batch, width = shape
    if angles.shape[:-1] not in ((length, 1, 1), (length, batch, 1)):
        return "the angles are not one row for each position"
    rotated = angles.size(3)
    return None if 0 < rotated <= width and rotated % 2 == 0 else "the angles do not fit a head"


def rotate(x: Tensor, angles: Tensor, options: Rotation) -> Tensor:
    """x is [sequence, batch, heads, width]."""
    return _rotate(x, angles, None, options)


def rotate_packed(
    x: Tensor,
    angles: Tensor,
    options: Rotation,
    offsets: Tensor,
    ranks: int = 1,
    rank: int = 0,
    running: bool | None = False,
) -> Tensor:
    """x is [tokens, heads, width]. The kernels' `packed_positions` explains the rest."""
    find = kernels_for("rope", x).packed_positions
    positions = find(offsets, x.size(0), angles.size(0), ranks, rank, running)
    return _rotate(x.unsqueeze(1), angles, positions, options).squeeze(1)


def angles_by_token(angles: Tensor, offsets: Tensor, tokens: int) -> Tensor:
    """A row for each token of a packed row, whose documents all start at the table's first."""
    find = kernels_for("rope", angles).packed_positions
    return angles.index_select(0, find(offsets, tokens, angles.size(0), 1, 0, False))


def split_qkv(
    joined: Tensor,
    queries: int,
    angles: Tensor | None,
    options: Rotation,
    norms: HeadNorms | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Contiguous queries, keys and values. The first two get the norms, and then the angles.

    `joined` is [sequence, batch, groups, (queries + 2) * width]. The norms' weights are [width],
    and of one type.
    """
    of_norms = (norms.key_weight, norms.query_weight, norms.options) if norms else ()
    return _split_qkv(joined, queries, angles, options, *of_norms)
