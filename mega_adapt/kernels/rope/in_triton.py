"""Rotary positions, on [sequence, batch, heads, width].

    y[i] = scale * (x[i] * cos(angle[i]) -+ x[partner of i] * sin(angle[i]))   One read, one write.

Megatron's projection lays each group's queries, key and value side by side. The same pass takes
them apart, and in backward puts their gradients back together. It can also take each query's and
key's RMSNorm before the rotation, by the norms' formulas. A program finds its tokens' sines and
cosines once, for all the heads of a group.
"""

import functools
import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..launch import Launcher
from ..norm.in_triton import unit_of
from ..norm.options import Norm
from ..strides import contiguous, dense_rows
from .options import HeadNorms, Rotation

_TILE = 256  # of a warp
_SUMMING_WARPS = 2  # more of them leave fewer partial sums of the norms' gradients
_HEADS_OF_A_PROGRAM = (8, 7, 6, 5, 4, 3, 2, 1)
_UNUSED = (0, 0, 0)
_NO_NORMS = None, None, Norm(0.0, rms=True)


@triton.jit
def _paired(  # type: ignore[no-untyped-def]
    row: tl.tensor,
    present: tl.tensor,
    WIDTH: tl.constexpr,
    ROTATED: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """Some rows, and the same with each element in its partner's place."""
    column = tl.arange(0, COLUMNS)[None, :]
    own = tl.load(row + column, mask=present & (column < WIDTH), other=0.0)
    if INTERLEAVED:
        even, odd = tl.split(tl.reshape(own, [own.shape[0], COLUMNS // 2, 2]))
        partners = tl.reshape(tl.join(odd, even), own.shape)
    else:
        partner = tl.where(column < ROTATED // 2, column + ROTATED // 2, column - ROTATED // 2)
        partners = tl.load(row + partner, mask=present & (column < ROTATED), other=0.0)
    return own, partners


@triton.jit(do_not_specialize=["tokens", "batch", "groups"])
def _rotary_kernel(
    joined: tl.tensor,  # read in forward and written in backward; the next three are the reverse
    query: tl.tensor,
    key: tl.tensor,  # None, with value, where there is only one tensor to rotate
    value: tl.tensor,
    angles: tl.tensor,  # None rotates nothing
    positions: tl.tensor,  # each token's row of angles; None is its place in the sequence
    query_weight: tl.tensor,  # None, with the next three, where there are no norms
    key_weight: tl.tensor,
    kept: tl.tensor,  # in backward, forward's `joined`
    weight_sums: tl.tensor,  # in backward, each program's share of both weights' gradients
    tokens: tl.tensor,
    batch: tl.tensor,
    groups: tl.tensor,
    scale: tl.tensor,
    eps: tl.tensor,
    joined_sequence_stride: tl.tensor,
    joined_batch_stride: tl.tensor,
    joined_head_stride: tl.tensor,
    query_sequence_stride: tl.tensor,
    query_batch_stride: tl.tensor,
    query_head_stride: tl.tensor,
    key_sequence_stride: tl.tensor,
    key_batch_stride: tl.tensor,
    key_head_stride: tl.tensor,
    value_sequence_stride: tl.tensor,
    value_batch_stride: tl.tensor,
    value_head_stride: tl.tensor,
    angle_sequence_stride: tl.tensor,
    angle_batch_stride: tl.tensor,
    QUERIES: tl.constexpr,  # of a group
    WIDTH: tl.constexpr,
    ROTATED: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    ZERO_CENTERED: tl.constexpr,
    BACKWARD: tl.constexpr,
    TOKENS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    group = (tl.program_id(0) % groups).to(tl.int64)
    token = tl.program_id(0) // groups * TOKENS + tl.arange(0, TOKENS)[:, None]
    place, sample = (token // batch).to(tl.int64), (token % batch).to(tl.int64)
    present, column = token < tokens, tl.arange(0, COLUMNS)[None, :]
    inside = present & (column < WIDTH)

    TURNED: tl.constexpr = QUERIES if key is None else QUERIES + 1
    start = place * joined_sequence_stride + sample * joined_batch_stride
    start += group * (QUERIES if key is None else QUERIES + 2) * joined_head_stride
    joined += start
    query += place * query_sequence_stride + sample * query_batch_stride
    query += group * QUERIES * query_head_stride
    last = query + tl.full([], QUERIES - 1, tl.int64) * query_head_stride
    if key is not None:
        last = key + place * key_sequence_stride + sample * key_batch_stride
        last += group * key_head_stride
        value += place * value_sequence_stride + sample * value_batch_stride
        value += group * value_head_stride
        joined_value = joined + TURNED * joined_head_stride
        unturned = tl.load((value if BACKWARD else joined_value) + column, mask=inside)

    own, partners = _paired(
        query if BACKWARD else joined, present, WIDTH, ROTATED, INTERLEAVED, COLUMNS
    )
    if kept is not None:
        kept += start + column
        next_input = tl.load(kept, mask=inside, other=0.0)
    if angles is not None:
        if positions is not None:
            place = tl.load(positions + place, mask=present, other=0).to(tl.int64)
        angles += place * angle_sequence_stride + sample * angle_batch_stride
        angle, partners_angle = _paired(angles, present, ROTATED, ROTATED, INTERLEAVED, COLUMNS)
        leads = column % 2 == 0 if INTERLEAVED else column < ROTATED // 2
        cos = scale * tl.cos(angle.to(tl.float32))
        if BACKWARD:
            sin = tl.where(leads, scale, -scale) * tl.sin(partners_angle.to(tl.float32))
        else:
            sin = tl.where(leads, -scale, scale) * tl.sin(angle.to(tl.float32))

    for head in tl.static_range(TURNED):
        result, others = own.to(tl.float32), partners.to(tl.float32)
        target = (joined if BACKWARD else query) + column
        if kept is not None:
            x = next_input.to(tl.float32)
        if head + 1 < TURNED:  # the next head is on its way during this one's arithmetic
            joined += joined_head_stride
            query = last if head + 2 == TURNED else query + query_head_stride
            own, partners = _paired(
                query if BACKWARD else joined, present, WIDTH, ROTATED, INTERLEAVED, COLUMNS
            )
            if kept is not None:
                kept += joined_head_stride
                next_input = tl.load(kept, mask=inside, other=0.0)

        if query_weight is not None and head % QUERIES == 0:
            weight = (key_weight if head == QUERIES else query_weight) + 0 * token
            gain, others_gain = _paired(weight, present, WIDTH, ROTATED, INTERLEAVED, COLUMNS)
            gain = gain.to(tl.float32) + ZERO_CENTERED
            others_gain = others_gain.to(tl.float32) + ZERO_CENTERED
            weight_sum = tl.zeros(gain.shape, tl.float32)
        if query_weight is not None and not BACKWARD:
            _, inverse_deviation = unit_of(result, inside, eps, WIDTH, True)
            result *= inverse_deviation * gain
            others *= inverse_deviation * others_gain
        if angles is not None:
            result = tl.where(column < ROTATED, result * cos + others * sin, result)
        if kept is not None:
            # A token past the end is zeros, and with an eps of 0 would put NaN in the sums.
            unit, inverse_deviation = unit_of(x, inside, tl.where(present, eps, 1.0), WIDTH, True)
            weight_sum += result * unit
            result *= gain
            result -= unit * (tl.sum(result * unit, 1, keep_dims=True) / WIDTH)
            result *= inverse_deviation
            if head + 1 >= QUERIES:
                share = (2 * tl.program_id(0).to(tl.int64) + (head + 1 - QUERIES)) * WIDTH + column
                total = tl.sum(weight_sum, 0, keep_dims=True)
                tl.store(weight_sums + share, total, mask=column < WIDTH)
        tl.store(target, result, mask=inside)
    if key is not None:
        tl.store((joined_value if BACKWARD else value) + column, unturned, mask=inside)


@triton.jit(do_not_specialize=["tokens", "documents", "rows", "ranks", "rank"])
def _positions_kernel(
    offsets: tl.tensor,
    positions: tl.tensor,
    tokens: tl.tensor,
    documents: tl.tensor,
    rows: tl.tensor,
    ranks: tl.tensor,
    rank: tl.tensor,
    RUNNING: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    document, left = tl.zeros([BLOCK], tl.int32), documents
    while left > 1:  # the last document that starts at or before the token
        later = document + left // 2
        document = tl.where(tl.load(offsets + later) // ranks <= token, later, document)
        left -= left // 2
    start = tl.load(offsets + document)
    half = (tl.load(offsets + document + 1) - start) // ranks // 2
    position = token - start // ranks
    if ranks > 1:
        position += tl.where(position < half, rank, 2 * ranks - rank - 2) * half
    if RUNNING is None:
        position += tl.where(tl.load(offsets + documents) == rows, start, 0)
    elif RUNNING:
        position += start
    tl.store(positions + token, tl.minimum(tl.maximum(position, 0), rows - 1), mask=token < tokens)


_rotary = {warps: Launcher(_rotary_kernel, num_warps=warps) for warps in (1, _SUMMING_WARPS)}
_positions = Launcher(_positions_kernel, num_warps=4)


def packed_positions(
    offsets: Tensor, tokens: int, rows: int, ranks: int, rank: int, running: bool | None
) -> Tensor:
    """Each token's row in a table of angles, where documents start at `offsets`.

    Of each document's 2 * `ranks` pieces, a rank holds its own from the front and from the back.
    With `running` the rows go on across documents; with None, if there is a row for each token.
    """
    positions = offsets.new_empty(tokens, dtype=torch.int32)
    scalars = tokens, offsets.numel() - 1, rows, ranks, rank, running, 128
    _positions(math.ceil(tokens / 128), (offsets.contiguous(), positions), scalars)
    return positions


def rotate(
    x: Tensor, angles: Tensor, positions: Tensor | None, options: Rotation, backward: bool
) -> Tensor:
    y, heads = x.new_empty(x.shape), x.size(2)
    x = x if x.stride(3) == 1 else x.contiguous()
    together = next(count for count in _HEADS_OF_A_PROGRAM if heads % count == 0)
    joined, apart = (y, x) if backward else (x, y)
    tensors = joined, apart, None, None, dense_rows(angles), positions
    _launch(tensors, joined.stride()[:3], heads // together, together, options, backward)
    return y


def split_qkv(
    joined: Tensor,
    queries: int,
    angles: Tensor | None,
    options: Rotation,
    norms: HeadNorms | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """From [sequence, batch, groups, (queries + 2) * width]."""
    length, batch, groups, size = joined.shape
    joined, width = joined.contiguous(), size // (queries + 2)
    query = joined.new_empty((length, batch, groups * queries, width))
    key = joined.new_empty((length, batch, groups, width))
    value = torch.empty_like(key)
    tensors = joined, query, key, value, dense_rows(angles), None
    strides = batch * groups * size, groups * size, width
    _launch(tensors, strides, groups, queries, options, False, norms)
    return query, key, value


def join_qkv(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    angles: Tensor | None,
    options: Rotation,
    norms: HeadNorms | None = None,
    kept: Tensor | None = None,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """The gradients of `split_qkv`'s input and of the norms' weights, from those of its results.

    With norms, `kept` is that input.
    """
    length, batch, groups, width = key.shape
    queries = query.size(2) // groups
    size = (queries + 2) * width
    joined, angles = key.new_empty((length, batch, groups, size)), dense_rows(angles)
    tensors = joined, dense_rows(query), dense_rows(key), dense_rows(value), angles, None
    strides = batch * groups * size, groups * size, width
    sums = _launch(tensors, strides, groups, queries, options, True, norms, contiguous(kept))
    if norms is None or sums is None:
        return joined, None, None
    of_queries, of_keys = sums.sum(0).to(norms.query_weight.dtype)
    return joined, of_queries, of_keys


@functools.cache
def _tile(width: int, warps: int) -> tuple[int, int]:
    columns = triton.next_power_of_2(max(width, 2))
    return max(_TILE * warps // columns, 1), columns


def _launch(
    tensors: tuple[Any, ...],
    joined_strides: tuple[int, ...],
    groups: int,
    queries: int,
    options: Rotation,
    backward: bool,
    norms: HeadNorms | None = None,
    kept: Tensor | None = None,
) -> Tensor | None:
    """With `kept`, it returns the partial sums of the norms' gradients: [programs, 2, width]."""
    _, query, key, value, angles, _ = tensors
    length, batch, _, width = query.shape
    warps = 1 if kept is None else _SUMMING_WARPS
    tile_tokens, columns = _tile(width, warps)
    programs = math.ceil(length * batch / tile_tokens) * groups
    query_weight, key_weight, norm = norms or _NO_NORMS
    sums = None if kept is None else kept.new_empty((programs, 2, width), dtype=torch.float32)
    rotated, angle_strides = 0, (0, 0)
    if angles is not None:
        rotated = angles.size(3)
        angle_strides = angles.stride(0), angles.stride(1) if angles.size(1) > 1 else 0
    scalars = (
        *(length * batch, batch, groups, options.scale, norm.eps),
        *joined_strides,
        *query.stride()[:3],
        *(_UNUSED if key is None else key.stride()[:3]),
        *(_UNUSED if value is None else value.stride()[:3]),
        *angle_strides,
        *(queries, width, rotated, options.interleaved, int(norm.zero_centered), backward),
        *(tile_tokens, columns),
    )
    weights = contiguous(query_weight), contiguous(key_weight)
    _rotary[warps](programs, (*tensors, *weights, kept, sums), scalars)
    return sums
