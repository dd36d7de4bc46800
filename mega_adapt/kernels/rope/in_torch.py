"""Rotary positions in torch: for CPU tensors, and for a backward that is itself differentiated."""

import torch
from torch import Tensor

from ..norm.in_torch import norm, norm_backward
from .options import HeadNorms, Rotation


def packed_positions(
    offsets: Tensor, tokens: int, rows: int, ranks: int, rank: int, running: bool | None
) -> Tensor:
    token = torch.arange(tokens, device=offsets.device, dtype=offsets.dtype)
    document = torch.searchsorted(offsets[1:-1] // ranks, token, right=True)
    start = offsets[document]
    half = (offsets[document + 1] - start) // ranks // 2
    position = token - start // ranks
    if ranks > 1:
        position = position + torch.where(position < half, rank, 2 * ranks - rank - 2) * half
    position = position + start * (offsets[-1] == rows if running is None else running)
    return position.clamp(0, rows - 1).int()


def rotate(
    x: Tensor, angles: Tensor, positions: Tensor | None, options: Rotation, backward: bool
) -> Tensor:
    angles = (angles if positions is None else angles[positions]).float()
    rotated = angles.size(3)
    column = torch.arange(rotated, device=x.device)
    partner = column ^ 1 if options.interleaved else (column + rotated // 2) % rotated
    sin = angles.sin() * torch.where(column < partner, -1, 1)
    part = x[..., :rotated].float()
    turned = part * angles.cos() + part[..., partner] * (sin[..., partner] if backward else sin)
    return torch.cat([(turned * options.scale).to(x.dtype), x[..., rotated:]], -1).contiguous()


def _parts(joined: Tensor, queries: int) -> tuple[Tensor, Tensor, Tensor]:
    heads = joined.unflatten(3, (queries + 2, joined.size(3) // (queries + 2)))
    return heads[:, :, :, :queries].flatten(2, 3), heads[:, :, :, -2], heads[:, :, :, -1]


def split_qkv(
    joined: Tensor,
    queries: int,
    angles: Tensor | None,
    options: Rotation,
    norms: HeadNorms | None = None,
) -> tuple[Tensor, ...]:
    query, key, value = _parts(joined, queries)
    if norms is not None:
        query = norm(query.float(), norms.query_weight, None, norms.options)
        key = norm(key.float(), norms.key_weight, None, norms.options)
    if angles is not None:
        query, key = (rotate(part, angles, None, options, False) for part in (query, key))
    return tuple(joined.new_empty(part.shape).copy_(part) for part in (query, key, value))


def join_qkv(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    angles: Tensor | None,
    options: Rotation,
    norms: HeadNorms | None = None,
    kept: Tensor | None = None,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    queries, of_queries, of_keys = query.size(2) // key.size(2), None, None
    if angles is not None:
        query, key = (rotate(part.float(), angles, None, options, True) for part in (query, key))
    if norms is not None and kept is not None:
        x, y, _ = _parts(kept, queries)
        query, of_queries, _ = norm_backward(x, norms[0], None, query, None, norms.options)
        key, of_keys, _ = norm_backward(y, norms[1], None, key, None, norms.options)
    grouped = query.unflatten(2, (key.size(2), queries)).flatten(3)
    return torch.cat([grouped, key, value], 3).to(value.dtype), of_queries, of_keys
