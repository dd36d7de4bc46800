"""softmax(scale · Q Kᵀ) V and its gradients, a tile of scores at a time, as in flash attention.

Forward keeps each query's log-sum-exp, in base 2. Backward makes the probabilities P again, twice:
with dS = P · (dO Vᵀ - rowsum(dO · O)), one kernel sums dQ = dS K, one dK = dSᵀ Q and dV = Pᵀ dO.
That is nine GEMMs where atomic adds would need seven, and it gives the same bits every time.

Inputs are [tokens, batch, heads, SIZE] with any outer strides. What is written is contiguous.
"""

import triton
import triton.language as tl

from .spans import count_of, is_seen, start_of, tiles_of

LOG2_E = tl.constexpr(1.4426950408889634)
_ANY_VALUE = ("spans", "spans_batch", "heads")  # no variant for these would be faster


@triton.jit
def _rows(
    head: tl.tensor,
    start: tl.tensor,
    stride: tl.tensor,
    length: tl.tensor,
    ROWS: tl.constexpr,
    SIZE: tl.constexpr,
    EDGE: tl.constexpr,
) -> tl.tensor:
    rows = tl.arange(0, ROWS)[:, None]
    places = head + start.to(tl.int64) * stride + (rows * stride + tl.arange(0, SIZE)[None, :])
    return tl.load(places, start + rows < length, other=0.0) if EDGE else tl.load(places)


@triton.jit
def _store_rows(
    head: tl.tensor, start: tl.tensor, stride: tl.tensor, length: tl.tensor, values: tl.tensor
) -> None:
    rows = tl.arange(0, values.shape[0])[:, None]
    places = head + start.to(tl.int64) * stride
    places += rows * stride + tl.arange(0, values.shape[1])[None, :]
    tl.store(places, values.to(head.dtype.element_ty), start + rows < length)


@triton.jit(do_not_specialize=_ANY_VALUE)
def forward(
    query: tl.tensor, key: tl.tensor, value: tl.tensor, spans: tl.tensor, hidden: tl.tensor,
    output: tl.tensor, lse: tl.tensor,
    q_token: tl.tensor, q_batch: tl.tensor, q_head: tl.tensor,
    k_token: tl.tensor, k_batch: tl.tensor, k_head: tl.tensor,
    v_token: tl.tensor, v_batch: tl.tensor, v_head: tl.tensor,
    spans_batch: tl.tensor, hidden_batch: tl.tensor, hidden_query: tl.tensor, hidden_key: tl.tensor,
    length: tl.tensor, heads: tl.tensor, scale: tl.tensor,
    GROUP: tl.constexpr, SIZE: tl.constexpr, BLOCK: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    # Under a causal mask the last blocks have the most to do, so they start first.
    start = (tl.num_programs(1) - 1 - tl.program_id(1)) * BLOCK
    row = tl.program_id(0).to(tl.int64)
    batch, head = row // heads, row % heads
    key += batch * k_batch + head // GROUP * k_head
    value += batch * v_batch + head // GROUP * v_head
    if hidden is not None:
        hidden += batch * hidden_batch
    own = start + tl.arange(0, BLOCK)
    first, last, tiles = tiles_of(spans + batch * spans_batch, own, length, STEP)
    q = _rows(query + batch * q_batch + head * q_head, start, q_token, length, BLOCK, SIZE, True)

    factor = scale * LOG2_E
    largest = tl.full([BLOCK], -1e30, tl.float32)  # finite: a row may see nothing in a tile
    total = tl.zeros([BLOCK], tl.float32)
    weighted = tl.zeros([BLOCK, SIZE], tl.float32)
    for EDGE in tl.static_range(2):
        for index in range(count_of(tiles, EDGE)):
            at = start_of(tiles, index, STEP, EDGE)
            scores = tl.dot(q, _rows(key, at, k_token, length, STEP, SIZE, EDGE).T)
            if EDGE:
                other = at + tl.arange(0, STEP)
                seen = is_seen(first, last, hidden, own, other, length, hidden_query, hidden_key)
                scores = tl.where(seen, scores, float("-inf"))
            raised = tl.maximum(largest, tl.max(scores, 1) * factor)
            weights = tl.exp2(scores * factor - raised[:, None])
            decay = tl.exp2(largest - raised)
            total = total * decay + tl.sum(weights, 1)
            v = _rows(value, at, v_token, length, STEP, SIZE, EDGE)
            weighted = tl.dot(weights.to(v.dtype), v, weighted * decay[:, None])
            largest = raised

    total = tl.where(own < length, total, 1.0)
    stride = tl.num_programs(0) * SIZE
    _store_rows(output + row * SIZE, start, stride, length, weighted * (1 / total)[:, None])
    tl.store(lse + row * length + own, largest + tl.log2(total), own < length)


@triton.jit(do_not_specialize=_ANY_VALUE)
def query_gradient(
    query: tl.tensor, key: tl.tensor, value: tl.tensor, spans: tl.tensor, hidden: tl.tensor,
    output: tl.tensor, lse: tl.tensor, upstream: tl.tensor, along_output: tl.tensor,
    to_query: tl.tensor,
    q_token: tl.tensor, q_batch: tl.tensor, q_head: tl.tensor,
    k_token: tl.tensor, k_batch: tl.tensor, k_head: tl.tensor,
    v_token: tl.tensor, v_batch: tl.tensor, v_head: tl.tensor,
    spans_batch: tl.tensor, hidden_batch: tl.tensor, hidden_query: tl.tensor, hidden_key: tl.tensor,
    length: tl.tensor, heads: tl.tensor, scale: tl.tensor,
    GROUP: tl.constexpr, SIZE: tl.constexpr, BLOCK: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    """Also writes `along_output`, the rowsum(dO · O) that `key_and_value_gradients` reads."""
    start = (tl.num_programs(1) - 1 - tl.program_id(1)) * BLOCK
    row = tl.program_id(0).to(tl.int64)
    batch, head = row // heads, row % heads
    key += batch * k_batch + head // GROUP * k_head
    value += batch * v_batch + head // GROUP * v_head
    if hidden is not None:
        hidden += batch * hidden_batch
    own = start + tl.arange(0, BLOCK)
    first, last, tiles = tiles_of(spans + batch * spans_batch, own, length, STEP)
    q = _rows(query + batch * q_batch + head * q_head, start, q_token, length, BLOCK, SIZE, True)
    stride = tl.num_programs(0) * SIZE
    do = _rows(upstream + row * SIZE, start, stride, length, BLOCK, SIZE, True)
    o = _rows(output + row * SIZE, start, stride, length, BLOCK, SIZE, True)
    along = tl.sum(do.to(tl.float32) * o.to(tl.float32), 1)
    tl.store(along_output + row * length + own, along, own < length)
    log_total = tl.load(lse + row * length + own, own < length, other=0.0)

    factor = scale * LOG2_E
    dq = tl.zeros([BLOCK, SIZE], tl.float32)
    for EDGE in tl.static_range(2):
        for index in range(count_of(tiles, EDGE)):
            at = start_of(tiles, index, STEP, EDGE)
            k = _rows(key, at, k_token, length, STEP, SIZE, EDGE)
            v = _rows(value, at, v_token, length, STEP, SIZE, EDGE)
            scores = tl.dot(q, k.T)
            dp = tl.dot(do, v.T)
            if EDGE:
                other = at + tl.arange(0, STEP)
                seen = is_seen(first, last, hidden, own, other, length, hidden_query, hidden_key)
                scores = tl.where(seen, scores, float("-inf"))
            ds = tl.exp2(scores * factor - log_total[:, None]) * (dp - along[:, None])
            dq = tl.dot(ds.to(k.dtype), k, dq)
    _store_rows(to_query + row * SIZE, start, stride, length, dq * scale)


@triton.jit(do_not_specialize=_ANY_VALUE)
def key_and_value_gradients(
    query: tl.tensor, key: tl.tensor, value: tl.tensor, spans: tl.tensor, hidden: tl.tensor,
    lse: tl.tensor, upstream: tl.tensor, along_output: tl.tensor, to_key: tl.tensor,
    to_value: tl.tensor,
    q_token: tl.tensor, q_batch: tl.tensor, q_head: tl.tensor,
    k_token: tl.tensor, k_batch: tl.tensor, k_head: tl.tensor,
    v_token: tl.tensor, v_batch: tl.tensor, v_head: tl.tensor,
    spans_batch: tl.tensor, hidden_batch: tl.tensor, hidden_query: tl.tensor, hidden_key: tl.tensor,
    length: tl.tensor, heads: tl.tensor, scale: tl.tensor,
    GROUP: tl.constexpr, SIZE: tl.constexpr, BLOCK: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    """A block of keys visits the tiles of all the query heads that share it."""
    start = tl.program_id(1) * BLOCK
    row = tl.program_id(0).to(tl.int64)
    batch, group = row // (heads // GROUP), row % (heads // GROUP)
    query += batch * q_batch + group * GROUP * q_head
    upstream += row * GROUP * SIZE
    lse += row * GROUP * length
    along_output += row * GROUP * length
    if hidden is not None:
        hidden += batch * hidden_batch
    own = start + tl.arange(0, BLOCK)
    first, last, tiles = tiles_of(spans + batch * spans_batch, own, length, STEP)
    k = _rows(key + batch * k_batch + group * k_head, start, k_token, length, BLOCK, SIZE, True)
    v = _rows(value + batch * v_batch + group * v_head, start, v_token, length, BLOCK, SIZE, True)

    factor = scale * LOG2_E
    stride = tl.num_programs(0) * SIZE
    dk = tl.zeros([BLOCK, SIZE], tl.float32)
    dv = tl.zeros([BLOCK, SIZE], tl.float32)
    for EDGE in tl.static_range(2):
        for index in range(count_of(tiles, EDGE) * GROUP):
            at, head = start_of(tiles, index // GROUP, STEP, EDGE), index % GROUP
            other = at + tl.arange(0, STEP)
            q = _rows(query + head * q_head, at, q_token, length, STEP, SIZE, EDGE)
            do = _rows(upstream + head * SIZE, at, stride * GROUP, length, STEP, SIZE, EDGE)
            log_total = _numbers(lse + head * length, other, length, EDGE)
            along = _numbers(along_output + head * length, other, length, EDGE)
            scores = tl.dot(k, q.T)
            if EDGE:
                seen = is_seen(first, last, hidden, own, other, length, hidden_key, hidden_query)
                scores = tl.where(seen, scores, float("-inf"))
            p = tl.exp2(scores * factor - log_total[None, :])
            dp = tl.dot(v, do.T)
            dv = tl.dot(p.to(do.dtype), do, dv)
            dk = tl.dot((p * (dp - along[None, :])).to(q.dtype), q, dk)
    _store_rows(to_key + row * SIZE, start, stride, length, dk * scale)
    _store_rows(to_value + row * SIZE, start, stride, length, dv)


@triton.jit
def _numbers(row: tl.tensor, places: tl.tensor, length: tl.tensor, EDGE: tl.constexpr) -> tl.tensor:
    return tl.load(row + places, places < length, other=0.0) if EDGE else tl.load(row + places)
