"""From a router's logits to each token's experts and weights, and the sums that its losses need.

    scores  = softmax(x), sigmoid(x) or sqrt(softplus(x))
    chosen  = the topk largest of scores + bias, within the best groups
    weights = the chosen scores, over their sum, times a scale

Forward reads the logits once. Backward reads them again, and writes their gradient. No sum is
atomic, so the same logits give the same bits.
"""

import math
import os

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra import libdevice

from ..launch import Launcher
from .routing_options import Decision, Routing, Statistics

_TILE = 1024  # logits in a program, unless one token has more
_OUT = tl.constexpr(-(2**31))  # ranks below every float
# A score's last bit can decide the choice, so a GPU uses the functions that torch does.
_HAS_LIBDEVICE = tl.constexpr(os.environ.get("TRITON_INTERPRET") != "1")


@triton.jit
def _exp(x: tl.tensor) -> tl.tensor:
    return libdevice.exp(x) if _HAS_LIBDEVICE else tl.exp(x)


@triton.jit
def _log1p(x: tl.tensor) -> tl.tensor:
    return libdevice.log1p(x) if _HAS_LIBDEVICE else _log1p_by_log(x)


@triton.jit
def _log1p_by_log(x: tl.tensor) -> tl.tensor:
    kept = (1.0 + x) - 1.0
    return tl.where(kept == 0.0, x, tl.log(1.0 + x) * (x / kept))


@triton.jit
def _row_sum(x: tl.tensor) -> tl.tensor:
    return tl.sum(x, 1, keep_dims=True)


@triton.jit
def _softmax(x: tl.tensor):  # type: ignore[no-untyped-def]
    """And the logsumexp."""
    top = tl.max(x, 1, keep_dims=True)
    powers = _exp(x - top)
    total = _row_sum(powers)
    return tl.div_rn(powers, total), top + tl.log(total)


@triton.jit
def _scores(x: tl.tensor, SCORE: tl.constexpr) -> tl.tensor:
    if SCORE == "softmax":
        scores, _ = _softmax(x)
    elif SCORE == "sigmoid":
        scores = tl.div_rn(1.0, 1.0 + _exp(-x))
    else:
        scores = tl.sqrt_rn(tl.where(x > 20.0, x, _log1p(_exp(x))))
    return scores


@triton.jit
def _normalized(scores: tl.tensor) -> tl.tensor:
    return tl.div_rn(scores, _row_sum(scores) + 1e-20)


@triton.jit
def _normalized_backward(scores: tl.tensor, upstream: tl.tensor) -> tl.tensor:
    total = _row_sum(scores) + 1e-20
    return (upstream - _row_sum(upstream * scores) / total) / total


@triton.jit
def _flip_negatives(bits: tl.tensor) -> tl.tensor:
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


@triton.jit
def _ranks(values: tl.tensor, present: tl.tensor) -> tl.tensor:
    """Integers in the floats' order, with NaN highest as in torch.topk. Any row has a largest."""
    ranks = _flip_negatives(values.to(tl.int32, bitcast=True))
    return tl.where(present, tl.where(values != values, 0x7FFFFFFF, ranks), _OUT)


@triton.jit
def _top(ranks: tl.tensor, COUNT: tl.constexpr):  # type: ignore[no-untyped-def]
    """Each entry's place among its row's COUNT largest, or -1, and their sum. Ties go left."""
    column = tl.arange(0, ranks.shape[1])[None, :]
    places = tl.full(ranks.shape, -1, tl.int32)
    total = tl.zeros((ranks.shape[0], 1), tl.float32)
    for place in range(COUNT):
        best = tl.max(ranks, 1, keep_dims=True)
        first = tl.min(tl.where(ranks == best, column, ranks.shape[1]), 1, keep_dims=True)
        places = tl.where(column == first, place, places)
        ranks = tl.where(column == first, _OUT, ranks)
        total += _flip_negatives(best).to(tl.float32, bitcast=True)
    return places, total


@triton.jit
def _within_best_groups(
    ranks: tl.tensor,
    TOPK: tl.constexpr,
    GROUPS: tl.constexpr,
    GROUP_TOPK: tl.constexpr,
    GROUP_WIDTH: tl.constexpr,
) -> tl.tensor:
    """A group is judged by the sum of its TOPK // GROUP_TOPK best."""
    TOKENS: tl.constexpr = ranks.shape[0]
    PADDED: tl.constexpr = ranks.shape[1] // GROUP_WIDTH
    _, totals = _top(tl.reshape(ranks, (TOKENS * PADDED, GROUP_WIDTH)), TOPK // GROUP_TOPK)
    present = tl.arange(0, PADDED)[None, :] < GROUPS
    places, _ = _top(_ranks(tl.reshape(totals, (TOKENS, PADDED)), present), GROUP_TOPK)
    places = tl.broadcast_to(places[:, :, None], (TOKENS, PADDED, GROUP_WIDTH))
    return tl.where(tl.reshape(places, ranks.shape) >= 0, ranks, _OUT)


@triton.jit
def _tokens(padding: tl.tensor, tokens: tl.tensor, rows: tl.tensor, BLOCK: tl.constexpr):  # type: ignore[no-untyped-def]
    """This program's tokens, all of one row; which of them exist; and which count in the sums."""
    block, row = tl.program_id(0) // rows, tl.program_id(0) % rows
    token = (block.to(tl.int64) * BLOCK + tl.arange(0, BLOCK)[:, None]) * rows + row
    exists = token < tokens
    counts = exists
    if padding is not None:
        counts = counts & (tl.load(padding + token, mask=exists, other=1) == 0)
    return token, exists, counts


@triton.jit
def _routing_kernel(
    logits: tl.tensor,
    bias: tl.tensor,
    padding: tl.tensor,
    weights: tl.tensor,
    chosen: tl.tensor,
    shares: tl.tensor,
    favourites: tl.tensor,
    z: tl.tensor,
    load: tl.tensor,
    tokens: tl.tensor,
    rows: tl.tensor,
    scale: tl.tensor,
    EXPERTS: tl.constexpr,
    TOPK: tl.constexpr,
    SCORE: tl.constexpr,
    PRE_SOFTMAX: tl.constexpr,
    GROUPS: tl.constexpr,
    GROUP_TOPK: tl.constexpr,
    GROUP_WIDTH: tl.constexpr,  # each group is padded to this power of two
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token, exists, counts = _tokens(padding, tokens, rows, BLOCK)
    column = tl.arange(0, WIDTH)[None, :]
    SIZE: tl.constexpr = EXPERTS // GROUPS
    if SIZE == GROUP_WIDTH or GROUPS == 1:  # the compiler then sees that loads are contiguous
        expert, present = column, column < EXPERTS
    else:
        expert = column // GROUP_WIDTH * SIZE + column % GROUP_WIDTH
        present = (column % GROUP_WIDTH < SIZE) & (expert < EXPERTS)
    x = tl.load(logits + token * EXPERTS + expert, mask=exists & present, other=0.0)
    x = tl.where(present, x.to(tl.float32), -float("inf"))
    scores = _scores(x, SCORE)

    POST_SOFTMAX: tl.constexpr = SCORE == "softmax" and not PRE_SOFTMAX
    merits = x if POST_SOFTMAX else scores
    if bias is not None:
        merits += tl.load(bias + expert, mask=present, other=0.0)
    ranks = _ranks(merits, present)
    if GROUP_TOPK < GROUPS:
        ranks = _within_best_groups(ranks, TOPK, GROUPS, GROUP_TOPK, GROUP_WIDTH)
    places, _ = _top(ranks, TOPK)
    taken = places >= 0

    if POST_SOFTMAX:
        weight, _ = _softmax(tl.where(taken, x, -float("inf")))
    elif SCORE != "softmax" and TOPK > 1:
        weight = _normalized(tl.where(taken, scores, 0.0))
    else:
        weight = scores
    tl.store(weights + token * TOPK + places, weight * scale, mask=exists & taken)
    tl.store(chosen + token * TOPK + places, expert, mask=exists & taken)

    part = tl.program_id(0).to(tl.int64) * EXPERTS + expert
    if shares is not None:
        share = scores if SCORE == "softmax" else _normalized(scores)
        favoured, _ = _top(_ranks(share, present), TOPK)
        tl.store(shares + part, tl.sum(tl.where(counts, share, 0.0), 0)[None, :], mask=present)
        times = tl.sum((counts & (favoured >= 0)).to(tl.int32), 0)
        tl.store(favourites + part, times[None, :], mask=present)
    if z is not None:
        _, logsumexp = _softmax(x)
        tl.store(z + tl.program_id(0), tl.sum(tl.where(counts, logsumexp * logsumexp, 0.0)))
    if load is not None:
        tl.store(load + part, tl.sum((counts & taken).to(tl.int32), 0)[None, :], mask=present)


@triton.jit
def _routing_backward_kernel(
    logits: tl.tensor,
    padding: tl.tensor,
    chosen: tl.tensor,
    d_weights: tl.tensor,
    d_shares: tl.tensor,
    d_z: tl.tensor,
    d_logits: tl.tensor,
    tokens: tl.tensor,
    rows: tl.tensor,
    scale: tl.tensor,
    d_shares_row: tl.tensor,  # strides
    d_shares_expert: tl.tensor,
    EXPERTS: tl.constexpr,
    TOPK: tl.constexpr,
    SCORE: tl.constexpr,
    PRE_SOFTMAX: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token, exists, counts = _tokens(padding, tokens, rows, BLOCK)
    expert = tl.arange(0, WIDTH)[None, :]
    present = expert < EXPERTS
    x = tl.load(logits + token * EXPERTS + expert, mask=exists & present, other=0.0)
    x = tl.where(present, x.to(tl.float32), -float("inf"))
    scores = _scores(x, SCORE)

    taken, d_weight = tl.zeros(x.shape, tl.int1), tl.zeros(x.shape, tl.float32)
    for place in tl.static_range(TOPK):
        here = expert == tl.load(chosen + token * TOPK + place, mask=exists, other=0)
        upstream = tl.load(d_weights + token * TOPK + place, mask=exists, other=0.0)
        taken, d_weight = taken | here, tl.where(here, upstream * scale, d_weight)

    dx, d_scores = tl.zeros(x.shape, tl.float32), tl.zeros(x.shape, tl.float32)
    if SCORE == "softmax" and not PRE_SOFTMAX:
        weight, _ = _softmax(tl.where(taken, x, -float("inf")))
        dx = weight * (d_weight - _row_sum(weight * d_weight))
    elif SCORE != "softmax" and TOPK > 1:
        d_scores = tl.where(
            taken, _normalized_backward(tl.where(taken, scores, 0.0), d_weight), 0.0
        )
    else:
        d_scores = d_weight

    if d_shares is not None:
        source = tl.program_id(0) % rows * d_shares_row + expert * d_shares_expert
        d_share = tl.where(counts, tl.load(d_shares + source, mask=present, other=0.0), 0.0)
        d_scores += d_share if SCORE == "softmax" else _normalized_backward(scores, d_share)
    if SCORE == "softmax":
        dx += scores * (d_scores - _row_sum(scores * d_scores))
    elif SCORE == "sigmoid":
        dx += d_scores * scores * (1.0 - scores)
    else:
        dx += d_scores * tl.where(scores == 0.0, 0.0, _scores(x, "sigmoid") / (2.0 * scores))
    if d_z is not None:
        softmax, logsumexp = _softmax(x)
        dx += tl.where(counts, 2.0 * tl.load(d_z) * logsumexp, 0.0) * softmax
    tl.store(d_logits + token * EXPERTS + expert, dx, mask=exists & present)


_routing = Launcher(_routing_kernel, num_warps=4)
_routing_backward = Launcher(_routing_backward_kernel, num_warps=4)


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


def choose_experts(
    logits: Tensor, bias: Tensor | None, padding: Tensor | None, how: Routing, wanted: Statistics
) -> Decision:
    experts, rows = logits.size(-1), wanted.rows
    tokens, group_width = logits.numel() // experts, _power_of_two(experts // how.groups)
    width = group_width * _power_of_two(how.groups)
    block = max(_TILE // width, 1)
    blocks = math.ceil(tokens // rows / block)
    new, parts = logits.new_empty, (blocks, rows, experts)
    decision = Decision(
        new((tokens, how.topk), dtype=torch.float32),
        new((tokens, how.topk), dtype=torch.int32),
        new(parts, dtype=torch.float32) if wanted.balance else None,
        new(parts, dtype=torch.int64) if wanted.balance else None,
        new((blocks, rows), dtype=torch.float32) if wanted.z else None,
        new(parts, dtype=torch.int64) if wanted.load else None,
    )
    scalars = tokens, rows, how.scale, experts, *how[:5], group_width, width, block
    _routing(blocks * rows, (logits, bias, padding, *decision), scalars)
    return decision


def choose_experts_backward(
    logits: Tensor,
    padding: Tensor | None,
    chosen: Tensor,
    d_weights: Tensor,
    d_shares: Tensor | None,
    d_z: Tensor | None,
    how: Routing,
    rows: int,
) -> Tensor:
    """The parts of a sum have one gradient, and only the first block's is read."""
    tokens, experts, d_logits = len(chosen), logits.size(-1), torch.empty_like(logits)
    block = max(_TILE // (width := _power_of_two(experts)), 1)
    strides = (0, 0) if d_shares is None else d_shares.stride()[1:]
    _routing_backward(
        math.ceil(tokens // rows / block) * rows,
        (logits, padding, chosen, d_weights.contiguous(), d_shares, d_z, d_logits),
        (tokens, rows, how.scale, *strides, experts, *how[:3], width, block),
    )
    return d_logits
