"""The statistics of rows of logits, taken as the GEMM makes them.

Each tile writes a few partial sums for each row, and a last kernel merges them in a fixed order.
So a row's statistics have the same bits in any chunk, whatever else is stored.

The GEMM can also store exp(x - anchor), before the row's peak is known. bf16 has fp32's range,
so any anchor near the peak gives these the same relative precision.
"""

import triton
import triton.language as tl
from torch import Tensor

from ..launch import Launcher
from ..loss import options as layout
from ..loss.forward import FAR, LOWEST, fault_of, rebased, store_statistics
from ..loss.logits import EXACT, exp
from ..loss.options import Options
from ..persistent import programs
from . import labels, tiles
from .tiles import (
    BLOCK_M,
    BLOCK_N,
    corner,
    count_tiles,
    load_or_one,
    logits_at,
    store_tile,
    tempered,
    without_padding,
)

_MERGED = 64, 16  # tiles and rows at a time


@triton.jit
def anchor_of(highest_sample: tl.tensor, scale: tl.tensor) -> tl.tensor:
    """Well above the sample, since the peak can only lie on that side."""
    return tempered(highest_sample, scale, 1.0) + 30.0


@tiles.kernel
def _statistics_kernel(
    partials: tl.tensor,  # [tiles of columns, 2 + ENTROPY, tokens]: peak, total and moment
    temperature: tl.tensor,
    samples: tl.tensor,
    hidden: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,  # for the logits or, given samples, their exponentials
    tokens: tl.tensor,
    width: tl.tensor,
    real_width: tl.tensor,
    scale: tl.tensor,
    SIZE: tl.constexpr,
    UNROUNDED: tl.constexpr,
    PROGRAMS: tl.constexpr,
    ENTROPY: tl.constexpr,
) -> None:
    # The epilogue counts tiles by itself, so that the next tile's loads need not wait for it.
    done = tl.program_id(0) - PROGRAMS
    for tile in tl.range(tl.program_id(0), count_tiles(tokens, width), PROGRAMS, flatten=True):
        row, column = corner(tile, tokens, width, SIZE)
        # Loaded ahead of the GEMM, which hides their latency.
        safe_rows = tl.minimum(row + tl.arange(0, BLOCK_M), tokens - 1)
        divisor = load_or_one(temperature, safe_rows[:, None])
        highest_sample = load_or_one(samples, 2 * safe_rows + 1)
        logits = logits_at(hidden, weight, row, column, SIZE, UNROUNDED)
        done += PROGRAMS
        row, column = corner(done, tokens, width, SIZE)
        if out is not None and samples is None:
            store_tile(out, row, column, logits)
        rows = row + tl.arange(0, BLOCK_M)
        present = rows < tokens
        x = without_padding(tempered(logits, scale, divisor), column, real_width, -float("inf"))
        peak = tl.maximum(tl.max(x, 1), LOWEST)
        below = x - peak[:, None]
        terms = exp(below)
        mine = partials + (column // BLOCK_N * (2 + ENTROPY)).to(tl.int64) * tokens + rows
        tl.store(mine, peak, present)
        tl.store(mine + tokens, tl.sum(terms, 1), present)
        if ENTROPY:
            tl.store(mine + 2 * tokens, -tl.sum(terms * tl.maximum(below, -FAR), 1), present)
        if samples is not None:
            growth = exp(peak - anchor_of(highest_sample, scale))
            store_tile(out, row, column, terms * growth[:, None])


@tiles.kernel
def _merge_kernel(
    partials: tl.tensor,
    samples: tl.tensor,
    target: tl.tensor,
    temperature: tl.tensor,
    statistics: tl.tensor,
    tokens: tl.tensor,
    width: tl.tensor,
    real_width: tl.tensor,
    vocab_size: tl.tensor,
    shard_start: tl.tensor,
    ignore_index: tl.tensor,
    scale: tl.tensor,
    ENTROPY: tl.constexpr,
    TILES: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    rows = tl.minimum(tl.program_id(0).to(tl.int64) * LANES + tl.arange(0, LANES), tokens - 1)
    peaks = tl.full([TILES, LANES], LOWEST, tl.float32)
    totals = tl.full([TILES, LANES], 0.0, tl.float32)
    moments = tl.full([TILES, LANES], 0.0, tl.float32)
    for start in range(0, real_width, TILES * BLOCK_N):
        columns = start + tl.arange(0, TILES)[:, None] * BLOCK_N + tl.full([1, LANES], 0, tl.int32)
        real = columns < real_width
        mine = partials + (columns // BLOCK_N * (2 + ENTROPY)).to(tl.int64) * tokens + rows[None, :]
        peak, total, moment = tl.load(mine, real, LOWEST), tl.load(mine + tokens, real, 0.0), 0.0
        if ENTROPY:
            moment = tl.load(mine + 2 * tokens, real, 0.0)
        higher = tl.maximum(peaks, peak)
        totals, moments = rebased(totals, moments, peaks - higher)
        total, moment = rebased(total, moment, peak - higher)
        peaks, totals, moments = higher, totals + total, moments + moment

    row_peak, row_moment = tl.max(peaks, 0), 0.0
    totals, moments = rebased(totals, moments, peaks - row_peak[None, :])
    if ENTROPY:
        row_moment = tl.sum(moments, 0)
    label = tl.load(target + rows)
    here = (label >= shard_start) & (label - shard_start < real_width)
    picked = tempered(tl.load(samples + 2 * rows), scale, load_or_one(temperature, rows))
    picked = tl.where(here, picked, 0.0)
    fault = fault_of(label, temperature, rows, vocab_size, ignore_index)
    row_total = tl.sum(totals, 0)
    store_statistics(statistics, rows, row_peak, row_total, row_moment, picked, 0.0, width, fault)


_statistics_launcher = Launcher(_statistics_kernel, **tiles.TILED)
_merge_launcher = Launcher(_merge_kernel, num_warps=4, **EXACT)


def statistics(
    hidden: Tensor,
    weight: Tensor,
    target: Tensor,
    temperature: Tensor | None,
    options: Options,
    out: Tensor | None,
    exponentials: bool,
) -> tuple[Tensor, Tensor]:
    """The loss's statistics of `hidden @ weight.T`, and what `factors` needs of this call.

    The logits, or their exponentials, are written to `out` if it is given.
    """
    (tokens, size), width, entropy = hidden.shape, len(weight), int(options.entropy)
    samples, grid = labels.sample(hidden, weight, target, options), programs(hidden.get_device())
    partials = samples.new_empty((-(-width // BLOCK_N.value), 2 + entropy, tokens))
    sizes = tokens, width, tiles.real_width_of(weight, options)
    vectors = partials, temperature, samples if exponentials else None
    matrices = tiles.descriptors(hidden, weight, out)
    constants = size, options.unrounded, grid, entropy
    _statistics_launcher(grid, (*vectors, *matrices), (*sizes, options.scale, *constants))

    merged = samples.new_empty((tokens, layout.STATISTICS))
    vocabulary = options.vocab_size, options.shard_start, options.ignore_index
    scalars = *sizes, *vocabulary, options.scale, entropy, *_MERGED
    tensors = partials, samples, target, temperature, merged
    _merge_launcher(-(-tokens // _MERGED[1]), tensors, scalars)
    return merged, samples
