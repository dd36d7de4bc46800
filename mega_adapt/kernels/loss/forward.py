"""The losses, forward: one read of the logits, and a few floats written per row.

    loss = log(total) + (1 - smoothing) * (peak - x[label]) + smoothing * mean(peak - x)
           + z_loss * (peak + log(total)) ** 2
    entropy = log(total) + moment / total
    where peak = max x, total = sum exp(x - peak) and moment = sum exp(x - peak) * (peak - x)

Every term is measured from the peak, so a large common offset costs no precision.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..launch import Launcher
from . import options as layout
from .logits import EXACT, addressed_by_row, exp, is_ignored, row_offset, transformed
from .options import Options, Results

# A kernel may read only constexpr globals.
PEAK, TOTAL, MOMENT = map(tl.constexpr, (layout.PEAK, layout.TOTAL, layout.MOMENT))
PICKED, GAP, WIDTH = map(tl.constexpr, (layout.PICKED, layout.GAP, layout.WIDTH))
FAULT, LOWEST, FAR = map(tl.constexpr, (layout.FAULT, layout.LOWEST, layout.FAR))
STATISTICS, NORMALIZER = map(tl.constexpr, (layout.STATISTICS, layout.NORMALIZER))
UNEVEN_SHARDS = tl.constexpr(layout.UNEVEN_SHARDS)
LABEL_OUT_OF_RANGE = tl.constexpr(layout.LABEL_OUT_OF_RANGE)
BAD_TEMPERATURE = tl.constexpr(layout.BAD_TEMPERATURE)

# `debug` keeps device_assert in the kernel. It would also check every integer operation.
CHECKED = {"debug": True, "sanitize_overflow": False, **EXACT}
_PER_LANE, _LANES = 8, 1024


@triton.jit
def rebased(totals: tl.tensor, moments: tl.tensor, drop: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The sums measured from a higher peak. `drop` is the old peak minus the new one."""
    shrink = exp(drop)
    return totals * shrink, (moments - totals * tl.maximum(drop, -FAR)) * shrink


@triton.jit
def _merge(
    peaks: tl.tensor, totals: tl.tensor, moments: tl.tensor, ENTROPY: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    peak = tl.max(peaks, 0)
    totals, moments = rebased(totals, moments, peaks - peak)
    moment = 0.0
    if ENTROPY:
        moment = tl.sum(moments, 0)
    return peak, tl.sum(totals, 0), moment


@triton.jit
def _regapped(
    gap: tl.tensor, share: tl.tensor, old_peak: tl.tensor, new_peak: tl.tensor
) -> tl.tensor:
    """The gap of columns that make up `share` of the vocabulary, measured from a new peak."""
    return gap + share * (new_peak - tl.where(share > 0, old_peak, new_peak))


@triton.jit
def fault_of(
    label: tl.tensor,
    temperature: tl.tensor,
    row: tl.tensor,
    vocab_size: tl.tensor,
    ignore_index: tl.tensor,
) -> tl.tensor:
    fault = tl.where((label >= 0) & (label < vocab_size), 0.0, 1.0)
    if temperature is not None:
        divisor = tl.load(temperature + row)
        fault = tl.where((divisor > 0) & (divisor < float("inf")), fault, 2.0)
    return tl.where(is_ignored(label, ignore_index), 0.0, fault)


@triton.jit
def store_statistics(
    out: tl.tensor,
    row: tl.tensor,
    peak: tl.tensor,
    total: tl.tensor,
    moment: tl.tensor,
    picked: tl.tensor,
    gap: tl.tensor,
    width: tl.tensor,
    fault: tl.tensor,
) -> None:
    out += row * STATISTICS
    tl.store(out + PEAK, peak)
    tl.store(out + TOTAL, total)
    tl.store(out + MOMENT, moment)
    tl.store(out + PICKED, picked)
    tl.store(out + GAP, gap)
    tl.store(out + WIDTH, width * 1.0)
    tl.store(out + FAULT, fault)


@triton.jit
def _store_loss(
    row: tl.tensor,
    loss: tl.tensor,
    normalizer: tl.tensor,
    entropy: tl.tensor,
    ignored: tl.tensor,
    peak: tl.tensor,
    total: tl.tensor,
    moment: tl.tensor,
    picked: tl.tensor,
    gap: tl.tensor,
    smoothing: tl.tensor,
    z_loss: tl.tensor,
) -> None:
    log_total = tl.log(total)
    distance = peak - picked
    if smoothing is not None:
        distance = (1.0 - smoothing) * distance + smoothing * gap
    value = log_total + distance
    if z_loss is not None:
        value += z_loss * (peak + log_total) * (peak + log_total)
    tl.store(loss + row, tl.where(ignored, 0.0, value))
    if entropy is not None:
        tl.store(entropy + row, tl.where(ignored, 0.0, log_total + moment / total))
    normalizer += row * NORMALIZER
    tl.store(normalizer + PEAK, peak)
    tl.store(normalizer + TOTAL, total)
    tl.store(normalizer + MOMENT, moment)


@triton.jit(
    do_not_specialize=["inner", "shard_start"],
    do_not_specialize_on_alignment=["target", "temperature"],
)
def scan_kernel(
    logits: tl.tensor,
    target: tl.tensor,
    temperature: tl.tensor,
    copy: tl.tensor,
    loss: tl.tensor,
    out: tl.tensor,  # the statistics, or the normalizer if `loss` is given
    entropy: tl.tensor,
    inner: tl.tensor,
    stride: tl.tensor,
    inner_stride: tl.tensor,
    width: tl.tensor,
    vocab_size: tl.tensor,
    shard_start: tl.tensor,
    ignore_index: tl.tensor,
    smoothing: tl.tensor,
    scale: tl.tensor,
    softcap: tl.tensor,
    z_loss: tl.tensor,
    ENTROPY: tl.constexpr,
    PADDED: tl.constexpr,
    PER_LANE: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    logits += row_offset(row, inner, stride, inner_stride)
    label = tl.load(target + row)
    if temperature is not None:  # c * tanh(u / c) / t is (c / t) * tanh((u / t) / (c / t))
        divisor = tl.load(temperature + row)
        scale = scale / divisor
        if softcap is not None:
            softcap = softcap / divisor
    real_width = tl.minimum(width, vocab_size - shard_start)
    column = label - shard_start
    here = (column >= 0) & (column < real_width)
    picked = transformed(tl.load(logits + column, mask=here, other=0.0), scale, softcap)

    # Each lane keeps its own peak, so threads exchange nothing until the row ends. A lane takes
    # PER_LANE logits at a time, to share the cost of rescaling its total.
    tile = tl.arange(0, PER_LANE)[:, None] * LANES + tl.arange(0, LANES)[None, :]
    peaks = tl.full([LANES], LOWEST, tl.float32)
    totals = tl.zeros([LANES], tl.float32)
    moments = tl.zeros([LANES], tl.float32)
    gaps = tl.zeros([LANES], tl.float32)
    shares = tl.zeros([LANES], tl.float32)
    start = 0
    while start < width:  # the interpreter fails on range() with a run-time bound
        columns = start + tile
        # Masking the load by real_width would stop it from being vectorised.
        x = tl.load(logits + columns, mask=columns < width, other=-float("inf"))
        if copy is not None:
            tl.store(copy + row * width + columns, x, mask=columns < width)
        x = transformed(x, scale, softcap)
        real = columns < real_width
        if PADDED or softcap is not None:
            x = tl.where(real, x, -float("inf"))
        new_peaks = tl.maximum(peaks, tl.max(x, 0))
        below = x - new_peaks[None, :]
        terms = exp(below)
        totals, older = rebased(totals, moments, peaks - new_peaks)
        totals += tl.sum(terms, 0)
        if ENTROPY:
            moments = older - tl.sum(terms * tl.maximum(below, -FAR), 0)
        if smoothing is not None:
            gaps = _regapped(gaps, shares / vocab_size, peaks, new_peaks)
            gaps -= tl.sum(tl.where(real, below * (1.0 / vocab_size), 0.0), 0)
            shares += tl.sum(real.to(tl.float32), 0)
        peaks = new_peaks
        start += PER_LANE * LANES

    peak, total, moment = _merge(peaks, totals, moments, ENTROPY)
    gap = 0.0
    if smoothing is not None:
        gap = tl.sum(_regapped(gaps, shares / vocab_size, peaks, peak), 0)
    ignored = is_ignored(label, ignore_index)
    fault = fault_of(label, temperature, row, vocab_size, ignore_index)
    if loss is None:
        store_statistics(out, row, peak, total, moment, picked, gap, width, fault)
    else:
        tl.device_assert(fault != 1, LABEL_OUT_OF_RANGE)
        tl.device_assert(fault != 2, BAD_TEMPERATURE)
        _store_loss(
            row, loss, out, entropy, ignored, peak, total, moment, picked, gap, smoothing, z_loss
        )


@triton.jit(do_not_specialize=["shards"], do_not_specialize_on_alignment=["target"])
def _combine_kernel(
    statistics: tl.tensor,
    target: tl.tensor,
    loss: tl.tensor,
    normalizer: tl.tensor,
    entropy: tl.tensor,
    shards: tl.tensor,
    vocab_size: tl.tensor,
    ignore_index: tl.tensor,
    smoothing: tl.tensor,
    z_loss: tl.tensor,
    SHARDS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    shard = tl.arange(0, SHARDS)
    present = shard < shards
    mine = statistics + (shard.to(tl.int64) * tl.num_programs(0) + row) * STATISTICS
    width = tl.load(statistics + WIDTH)
    uneven = present & (tl.load(mine + WIDTH, mask=present, other=0.0) != width)
    tl.device_assert(tl.sum(uneven.to(tl.int32), 0) == 0, UNEVEN_SHARDS)
    fault = tl.max(tl.load(mine + FAULT, mask=present, other=0.0), 0)
    tl.device_assert(fault != 1, LABEL_OUT_OF_RANGE)
    tl.device_assert(fault != 2, BAD_TEMPERATURE)

    peaks = tl.load(mine + PEAK, mask=present, other=LOWEST)
    totals = tl.load(mine + TOTAL, mask=present, other=0.0)
    moments = tl.load(mine + MOMENT, mask=present, other=0.0)
    peak, total, moment = _merge(peaks, totals, moments, entropy is not None)
    picked = tl.sum(tl.load(mine + PICKED, mask=present, other=0.0), 0)
    shares = tl.minimum(tl.maximum(vocab_size - shard * width, 0.0), width) / vocab_size
    gap = tl.sum(_regapped(tl.load(mine + GAP, mask=present, other=0.0), shares, peaks, peak), 0)
    ignored = is_ignored(tl.load(target + row), ignore_index)
    _store_loss(
        row, loss, normalizer, entropy, ignored, peak, total, moment, picked, gap, smoothing, z_loss
    )


_scan_launcher = Launcher(scan_kernel, num_warps=4, **CHECKED)
_combine_launcher = Launcher(_combine_kernel, num_warps=1, **CHECKED)


def _results(target: Tensor, options: Options) -> Results:
    loss = torch.empty_like(target, dtype=torch.float32)  # the target is contiguous
    normalizer = loss.new_empty((*loss.shape, layout.NORMALIZER))
    return loss, normalizer, torch.empty_like(loss) if options.entropy else None


def _scan(options: Options, logits: Tensor, target: Tensor, *tensors: Tensor | None) -> None:
    logits, rows = addressed_by_row(logits)
    padded = options.shard_start + rows[-1] > options.vocab_size
    scalars = *rows, *options.terms, options.entropy, padded, _PER_LANE, _LANES
    _scan_launcher(target.numel(), (logits, target, *tensors), scalars)


def whole_loss(
    logits: Tensor,
    target: Tensor,
    temperature: Tensor | None,
    copy: Tensor | None,
    options: Options,
) -> Results:
    """For unsharded logits. They are also written to a contiguous `copy`, if one is given."""
    results = _results(target, options)
    _scan(options, logits, target, temperature, copy, *results)
    return results


def shard_statistics(
    logits: Tensor,
    target: Tensor,
    temperature: Tensor | None,
    copy: Tensor | None,
    options: Options,
) -> Tensor:
    statistics = target.new_empty((*target.shape, layout.STATISTICS), dtype=torch.float32)
    _scan(options, logits, target, temperature, copy, None, statistics, None)
    return statistics


def combined_loss(statistics: Tensor, target: Tensor, options: Options) -> Results:
    """From every shard's statistics, stacked in vocabulary order."""
    results, shards = _results(target, options), statistics.size(0)
    terms = options.vocab_size, options.ignore_index, options.smoothing, options.z_loss
    scalars = shards, *terms, 1 << (shards - 1).bit_length()
    _combine_launcher(target.numel(), (statistics, target, *results), scalars)
    return results
