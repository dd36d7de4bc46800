"""Which tiles a block of tokens must visit, worked out on the device from each token's span.

A query's span is three numbers: the first key that it sees, one past the last, and where the part
without holes ends, which is the second number or else the first. A key has a span of queries.
A tile inside every span of a block needs no mask. The others that a span touches are its edges.
"""

import triton
import triton.language as tl


@triton.jit
def measure(
    hidden: tl.tensor, spans: tl.tensor, length: tl.tensor, batch_stride: tl.tensor,
    own_stride: tl.tensor, other_stride: tl.tensor, spans_stride: tl.tensor,
    BLOCK: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    """Writes one side's spans from a mask in memory, reading it once."""
    batch = tl.program_id(1).to(tl.int64)
    own = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    hidden += batch * batch_stride + own.to(tl.int64)[:, None] * own_stride
    first = tl.zeros([BLOCK, STEP], tl.int32) + length
    last = tl.zeros([BLOCK, STEP], tl.int32)
    count = tl.zeros([BLOCK, STEP], tl.int32)
    for start in range(0, length, STEP):
        other = start + tl.arange(0, STEP)[None, :]
        inside = (own[:, None] < length) & (other < length)
        seen = tl.load(hidden + other.to(tl.int64) * other_stride, inside, other=1) == 0
        first = tl.where(seen, tl.minimum(first, other), first)
        last = tl.where(seen, other + 1, last)
        count += seen.to(tl.int32)
    lowest, highest = tl.min(first, 1), tl.max(last, 1)
    solid = tl.where(tl.sum(count, 1) == highest - lowest, highest, lowest)
    spans += batch * spans_stride + own
    tl.store(spans, lowest, own < length)
    tl.store(spans + length, highest, own < length)
    tl.store(spans + 2 * length, solid, own < length)


@triton.jit
def tiles_of(spans: tl.tensor, own: tl.tensor, length: tl.tensor, STEP: tl.constexpr) -> tl.tuple:
    """The tokens' spans, and four tile numbers: edges, then whole tiles, then edges again."""
    inside = own < length
    first = tl.load(spans + own, inside, other=length)
    last = tl.load(spans + length + own, inside, other=0)
    solid = tl.load(spans + 2 * length + own, inside, other=length)
    begin = tl.min(first) // STEP
    end = tl.maximum(tl.cdiv(tl.max(last), STEP), begin)
    whole_begin = tl.minimum(tl.cdiv(tl.max(tl.where(inside, first, 0)), STEP), end)
    whole_end = tl.maximum(tl.minimum(tl.min(solid) // STEP, end), whole_begin)
    return first, last, (begin, whole_begin, whole_end, end)


@triton.jit
def count_of(tiles: tl.tuple, EDGE: tl.constexpr) -> tl.tensor:
    whole = tiles[2] - tiles[1]
    return tiles[3] - tiles[0] - whole if EDGE else whole


@triton.jit
def start_of(
    tiles: tl.tuple, index: tl.tensor, STEP: tl.constexpr, EDGE: tl.constexpr
) -> tl.tensor:
    """The first token of the edge, or of the whole tile, with that index."""
    if EDGE:
        tile = tiles[0] + index
        tile += tl.where(tile < tiles[1], 0, tiles[2] - tiles[1])
    else:
        tile = tiles[1] + index
    return tl.multiple_of(tile * STEP, STEP)


@triton.jit
def is_seen(
    first: tl.tensor,
    last: tl.tensor,
    hidden: tl.tensor,
    own: tl.tensor,
    other: tl.tensor,
    length: tl.tensor,
    own_stride: tl.tensor,
    other_stride: tl.tensor,
) -> tl.tensor:
    if hidden is None:
        seen = (first[:, None] <= other[None, :]) & (other[None, :] < last[:, None])
    else:
        hidden += (
            own.to(tl.int64)[:, None] * own_stride + other.to(tl.int64)[None, :] * other_stride
        )
        seen = tl.load(hidden, (own[:, None] < length) & (other[None, :] < length), other=1) == 0
    return seen
