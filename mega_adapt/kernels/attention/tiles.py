"""softmax(scale · Q Kᵀ) V and its gradients, a tile of scores at a time, as in flash attention.

Forward keeps each query's log-sum-exp, in base 2. Backward makes the probabilities P again, twice:
with dS = P · (dO Vᵀ - rowsum(dO · O)), one kernel sums dQ = dS K, one dK = dSᵀ Q and dV = Pᵀ dO.
That is nine GEMMs where atomic adds would need seven, and it gives the same bits every time.

Inputs are [tokens, batch, heads, SIZE] with any outer strides. What is written is contiguous.
With TMA, each of those tensors is a descriptor, whose block has the rows that are read at a time.
"""

import triton
import triton.language as tl

from .spans import count_of, is_seen, start_of, tiles_of

LOG2_E = tl.constexpr(1.4426950408889634)
_ANY_VALUE = ("spans", "spans_batch", "heads")  # no variant for these would be faster


@triton.jit
def _head(
    tensor: tl.tensor, strides: tl.tuple, batch: tl.tensor, head: tl.tensor, TMA: tl.constexpr
) -> tl.tuple:
    """What `_rows` needs to find one head of one row of the batch."""
    if TMA:
        return tensor, batch.to(tl.int32), head.to(tl.int32)
    else:
        return tensor + batch * strides[1] + head * strides[2], strides[0]


@triton.jit
def _rows(
    head: tl.tuple,
    start: tl.tensor,
    length: tl.tensor,
    ROWS: tl.constexpr,
    SIZE: tl.constexpr,
    EDGE: tl.constexpr,
) -> tl.tensor:
    if len(head) == 3:
        return head[0].load([head[1], head[2], start, 0]).reshape(ROWS, SIZE)
    else:
        rows, stride = tl.arange(0, ROWS)[:, None], head[1]
        places = (
            head[0] + start.to(tl.int64) * stride + (rows * stride + tl.arange(0, SIZE)[None, :])
        )
        return tl.load(places, start + rows < length, other=0.0) if EDGE else tl.load(places)


@triton.jit
def _store_rows(head: tl.tuple, start: tl.tensor, length: tl.tensor, values: tl.tensor) -> None:
    if len(head) == 3:
        block = values.to(head[0].dtype).reshape(head[0].block_shape)
        head[0].store([head[1], head[2], start, 0], block)
    else:
        rows, stride = tl.arange(0, values.shape[0])[:, None], head[1]
        places = head[0] + start.to(tl.int64) * stride
        places += rows * stride + tl.arange(0, values.shape[1])[None, :]
        tl.store(places, values.to(head[0].dtype.element_ty), start + rows < length)


@triton.jit(do_not_specialize=_ANY_VALUE)
def forward(
    spans: tl.tensor, hidden: tl.tensor, query: tl.tensor, key: tl.tensor, value: tl.tensor,
    output: tl.tensor, lse: tl.tensor,
    q_token: tl.tensor, q_batch: tl.tensor, q_head: tl.tensor,
    k_token: tl.tensor, k_batch: tl.tensor, k_head: tl.tensor,
    v_token: tl.tensor, v_batch: tl.tensor, v_head: tl.tensor,
    spans_batch: tl.tensor, hidden_batch: tl.tensor, hidden_query: tl.tensor, hidden_key: tl.tensor,
    length: tl.tensor, heads: tl.tensor, scale: tl.tensor,
    GROUP: tl.constexpr, SIZE: tl.constexpr, BLOCK: tl.constexpr, STEP: tl.constexpr,
    TMA: tl.constexpr,
) -> None:  # fmt: skip
    # Under a causal mask the last blocks have the most to do, so they start first.
    start = (tl.num_programs(1) - 1 - tl.program_id(1)) * BLOCK
    row = tl.program_id(0).to(tl.int64)
    batch, head = row // heads, row % heads
    dense = tl.num_programs(0) * SIZE, heads * SIZE, SIZE
    keys = _head(key, (k_token, k_batch, k_head), batch, head // GROUP, TMA)
    values = _head(value, (v_token, v_batch, v_head), batch, head // GROUP, TMA)
    if hidden is not None:
        hidden += batch * hidden_batch
    own = start + tl.arange(0, BLOCK)
    first, last, tiles = tiles_of(spans + batch * spans_batch, own, length, STEP)
    queries = _head(query, (q_token, q_batch, q_head), batch, head, TMA)
    q = _rows(queries, start, length, BLOCK, SIZE, True)

    factor = scale * LOG2_E
    largest = tl.full([BLOCK], -1e30, tl.float32)  # finite: a row may see nothing in a tile
    total = tl.zeros([BLOCK], tl.float32)
    weighted = tl.zeros([BLOCK, SIZE], tl.float32)
    for EDGE in tl.static_range(2):
        for index in range(count_of(tiles, EDGE)):
            at = start_of(tiles, index, STEP, EDGE)
            scores = tl.dot(q, _rows(keys, at, length, STEP, SIZE, EDGE).T)
            if EDGE:
                other = at + tl.arange(0, STEP)
                seen = is_seen(first, last, hidden, own, other, length, hidden_query, hidden_key)
                scores = tl.where(seen, scores, float("-inf"))
            raised = tl.maximum(largest, tl.max(scores, 1) * factor)
            weights = tl.exp2(scores * factor - raised[:, None])
            decay = tl.exp2(largest - raised)
            total = total * decay + tl.sum(weights, 1)
            v = _rows(values, at, length, STEP, SIZE, EDGE)
            weighted = tl.dot(weights.to(v.dtype), v, weighted * decay[:, None])
            largest = raised

    total = tl.where(own < length, total, 1.0)
    weighted *= (1 / total)[:, None]
    _store_rows(_head(output, dense, batch, head, TMA), start, length, weighted)
    tl.store(lse + row * length + own, largest + tl.log2(total), own < length)


@triton.jit(do_not_specialize=_ANY_VALUE)
def query_gradient(
    spans: tl.tensor, hidden: tl.tensor, query: tl.tensor, key: tl.tensor, value: tl.tensor,
    output: tl.tensor, lse: tl.tensor, upstream: tl.tensor, along_output: tl.tensor,
    to_query: tl.tensor,
    q_token: tl.tensor, q_batch: tl.tensor, q_head: tl.tensor,
    k_token: tl.tensor, k_batch: tl.tensor, k_head: tl.tensor,
    v_token: tl.tensor, v_batch: tl.tensor, v_head: tl.tensor,
    spans_batch: tl.tensor, hidden_batch: tl.tensor, hidden_query: tl.tensor, hidden_key: tl.tensor,
    length: tl.tensor, heads: tl.tensor, scale: tl.tensor,
    GROUP: tl.constexpr, SIZE: tl.constexpr, BLOCK: tl.constexpr, STEP: tl.constexpr,
    TMA: tl.constexpr,
) -> None:  # fmt: skip
    """Also writes `along_output`, the rowsum(dO · O) that `key_and_value_gradients` reads."""
    start = (tl.num_programs(1) - 1 - tl.program_id(1)) * BLOCK
    row = tl.program_id(0).to(tl.int64)
    batch, head = row // heads, row % heads
    dense = tl.num_programs(0) * SIZE, heads * SIZE, SIZE
    keys = _head(key, (k_token, k_batch, k_head), batch, head // GROUP, TMA)
    values = _head(value, (v_token, v_batch, v_head), batch, head // GROUP, TMA)
    if hidden is not None:
        hidden += batch * hidden_batch
    own = start + tl.arange(0, BLOCK)
    first, last, tiles = tiles_of(spans + batch * spans_batch, own, length, STEP)
    queries = _head(query, (q_token, q_batch, q_head), batch, head, TMA)
    q = _rows(queries, start, length, BLOCK, SIZE, True)
    do = _rows(_head(upstream, dense, batch, head, TMA), start, length, BLOCK, SIZE, True)
    o = _rows(_head(output, dense, batch, head, TMA), start, length, BLOCK, SIZE, True)
    along = tl.sum(do.to(tl.float32) * o.to(tl.float32), 1)
    tl.store(along_output + row * length + own, along, own < length)
    log_total = tl.load(lse + row * length + own, own < length, other=0.0)

    factor = scale * LOG2_E
    dq = tl.zeros([BLOCK, SIZE], tl.float32)
    for EDGE in tl.static_range(2):
        for index in range(count_of(tiles, EDGE)):
            at = start_of(tiles, index, STEP, EDGE)
            k = _rows(keys, at, length, STEP, SIZE, EDGE)
            v = _rows(values, at, length, STEP, SIZE, EDGE)
            scores = tl.dot(q, k.T)
            dp = tl.dot(do, v.T)
            if EDGE:
                other = at + tl.arange(0, STEP)
                seen = is_seen(first, last, hidden, own, other, length, hidden_query, hidden_key)
                scores = tl.where(seen, scores, float("-inf"))
            ds = tl.exp2(scores * factor - log_total[:, None]) * (dp - along[:, None])
            dq = tl.dot(ds.to(k.dtype), k, dq)
    _store_rows(_head(to_query, dense, batch, head, TMA), start, length, dq * scale)


@triton.jit(do_not_specialize=_ANY_VALUE)
def key_and_value_gradients(
    spans: tl.tensor, hidden: tl.tensor, query: tl.tensor, key: tl.tensor, value: tl.tensor,
    lse: tl.tensor, upstream: tl.tensor, along_output: tl.tensor, to_key: tl.tensor,
    to_value: tl.tensor,
    q_token: tl.tensor, q_batch: tl.tensor, q_head: tl.tensor,
    k_token: tl.tensor, k_batch: tl.tensor, k_head: tl.tensor,
    v_token: tl.tensor, v_batch: tl.tensor, v_head: tl.tensor,
    spans_batch: tl.tensor, hidden_batch: tl.tensor, hidden_query: tl.tensor, hidden_key: tl.tensor,
    length: tl.tensor, heads: tl.tensor, scale: tl.tensor,
    GROUP: tl.constexpr, SIZE: tl.constexpr, BLOCK: tl.constexpr, STEP: tl.constexpr,
    TMA: tl.constexpr,
) -> None:  # fmt: skip
    """A block of keys visits the tiles of all the query heads that share it."""
    start = tl.program_id(1) * BLOCK
    row = tl.program_id(0).to(tl.int64)
    batch, group = row // (heads // GROUP), row % (heads // GROUP)
    lse += row * GROUP * length
    along_output += row * GROUP * length
    if hidden is not None:
        hidden += batch * hidden_batch
    own = start + tl.arange(0, BLOCK)
    first, last, tiles = tiles_of(spans + batch * spans_batch, own, length, STEP)
    keys = _head(key, (k_token, k_batch, k_head), batch, group, TMA)
    values = _head(value, (v_token, v_batch, v_head), batch, group, TMA)
    k, v = (
        _rows(keys, start, length, BLOCK, SIZE, True),
        _rows(values, start, length, BLOCK, SIZE, True),
    )

    factor = scale * LOG2_E
    dense = tl.num_programs(0) * GROUP * SIZE, heads * SIZE, SIZE
    dk = tl.zeros([BLOCK, SIZE], tl.float32)
    dv = tl.zeros([BLOCK, SIZE], tl.float32)
    for EDGE in tl.static_range(2):
        for index in range(count_of(tiles, EDGE) * GROUP):
            at, head = start_of(tiles, index // GROUP, STEP, EDGE), index % GROUP
            other = at + tl.arange(0, STEP)
            queries = _head(query, (q_token, q_batch, q_head), batch, group * GROUP + head, TMA)
            upstreams = _head(upstream, dense, batch, group * GROUP + head, TMA)
            q = _rows(queries, at, length, STEP, SIZE, EDGE)
            do = _rows(upstreams, at, length, STEP, SIZE, EDGE)
            log_total = _numbers(lse + head * length, other, length, EDGE)
            along = _numbers(along_output + head * length, other, length, EDGE)
            scores = tl.dot(k, q.T)
            dp = tl.dot(v, do.T)
            if EDGE:
                seen = is_seen(first, last, hidden, own, other, length, hidden_key, hidden_query)
                scores = tl.where(seen, scores, float("-inf"))
            p = tl.exp2(scores * factor - log_total[None, :])
            dv = tl.dot(p.to(do.dtype), do, dv)
            dk = tl.dot((p * (dp - along[None, :])).to(q.dtype), q, dk)
    dense = tl.num_programs(0) * SIZE, heads // GROUP * SIZE, SIZE
    _store_rows(_head(to_key, dense, batch, group, TMA), start, length, dk * scale)
    _store_rows(_head(to_value, dense, batch, group, TMA), start, length, dv)


@triton.jit
def _numbers(row: tl.tensor, places: tl.tensor, length: tl.tensor, EDGE: tl.constexpr) -> tl.tensor:
    return tl.load(row + places, places < length, other=0.0) if EDGE else tl.load(row + places)
