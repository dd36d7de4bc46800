"""The logits' gradient: from a second GEMM, or from the exponentials that forward stored.

The formula is the loss's. Away from the label it is exp(x - peak) times a factor for each row, to
which the entropy adds a multiple of x - peak.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..launch import Launcher
from ..loss.forward import FAR, MOMENT, NORMALIZER, PEAK, TOTAL
from ..loss.logits import EXACT, exp, is_ignored
from ..loss.options import Options
from ..persistent import programs
from . import labels, tiles
from .forward import anchor_of
from .tiles import (
    BLOCK_M,
    corner,
    count_tiles,
    load_or_one,
    logits_at,
    store_tile,
    tempered,
    without_padding,
)

# A factor between this and its inverse leaves 2**54 of fp32's range for the upstream gradient and
# the GEMM's other operand.
_LARGEST_FACTOR = tl.constexpr(2.0**72)
_LANES = 128


@triton.jit
def _with_z_loss(
    factor: tl.tensor, peak: tl.tensor, total: tl.tensor, z_loss: tl.tensor
) -> tl.tensor:
    if z_loss is not None:
        factor *= 1.0 + 2.0 * z_loss * (peak + tl.log(total))
    return factor


@tiles.kernel
def _gradient_gemm_kernel(
    target: tl.tensor,
    temperature: tl.tensor,
    normalizer: tl.tensor,
    upstream: tl.tensor,
    entropy_upstream: tl.tensor,
    needed: tl.tensor,  # if it is given and false, nothing is done
    hidden: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    tokens: tl.tensor,
    width: tl.tensor,
    real_width: tl.tensor,
    ignore_index: tl.tensor,
    scale: tl.tensor,
    z_loss: tl.tensor,
    SIZE: tl.constexpr,
    UNROUNDED: tl.constexpr,
    PROGRAMS: tl.constexpr,
) -> None:
    count = count_tiles(tokens, width)
    if needed is not None:
        count = tl.where(tl.load(needed), count, 0)
    done = tl.program_id(0) - PROGRAMS  # as in forward, and so are the early loads
    for tile in tl.range(tl.program_id(0), count, PROGRAMS, flatten=True):
        row, column = corner(tile, tokens, width, SIZE)
        rows = tl.minimum(row + tl.arange(0, BLOCK_M), tokens - 1)[:, None]
        label, divisor = tl.load(target + rows), load_or_one(temperature, rows)
        of_loss, of_entropy = load_or_one(upstream, rows), load_or_one(entropy_upstream, rows)
        peak = tl.load(normalizer + rows * NORMALIZER + PEAK)
        total = tl.load(normalizer + rows * NORMALIZER + TOTAL)
        moment = tl.load(normalizer + rows * NORMALIZER + MOMENT)
        logits = logits_at(hidden, weight, row, column, SIZE, UNROUNDED)
        done += PROGRAMS
        row, column = corner(done, tokens, width, SIZE)
        slope = tempered(1.0 / total, scale, divisor)
        factor = _with_z_loss(slope * of_loss, peak, total, z_loss)
        below = tempered(logits, scale, divisor) - peak
        if entropy_upstream is not None:
            slope *= -of_entropy
            factor = tl.fma(tl.maximum(below, -FAR), slope, factor + slope * moment / total)
        # A select, not a product: an ignored row may hold NaN.
        result = tl.where(is_ignored(label, ignore_index), 0.0, exp(below) * factor)
        store_tile(out, row, column, without_padding(result, column, real_width, 0.0))


@triton.jit
def _in_range(factor: tl.tensor) -> tl.tensor:
    size = tl.abs(factor)
    return (size > 1.0 / _LARGEST_FACTOR) & (size < _LARGEST_FACTOR)  # false for NaN


@tiles.kernel
def _factor_kernel(
    samples: tl.tensor,
    normalizer: tl.tensor,
    factors: tl.tensor,
    lost: tl.tensor,
    tokens: tl.tensor,
    scale: tl.tensor,
    z_loss: tl.tensor,
    LANES: tl.constexpr,
) -> None:
    rows = tl.minimum(tl.program_id(0).to(tl.int64) * LANES + tl.arange(0, LANES), tokens - 1)
    peak = tl.load(normalizer + rows * NORMALIZER + PEAK)
    total = tl.load(normalizer + rows * NORMALIZER + TOTAL)
    to_probability = exp(anchor_of(tl.load(samples + 2 * rows + 1), scale) - peak) / total
    factor = _with_z_loss(tempered(to_probability, scale, 1.0), peak, total, z_loss)
    tl.store(factors + rows, factor)
    tl.store(lost + rows, ~(_in_range(to_probability) & _in_range(factor)))


_gemm_launcher = Launcher(_gradient_gemm_kernel, **tiles.TILED)
_factor_launcher = Launcher(_factor_kernel, num_warps=4, **EXACT)


def _project(
    hidden: Tensor, weight: Tensor, vectors: tuple[Any, ...], options: Options, out: Tensor
) -> None:
    (tokens, size), grid = hidden.shape, programs(hidden.get_device())
    sizes = tokens, len(weight), tiles.real_width_of(weight, options)
    terms = options.ignore_index, options.scale, options.z_loss
    scalars = *sizes, *terms, size, options.unrounded, grid
    _gemm_launcher(grid, (*vectors, *tiles.descriptors(hidden, weight, out)), scalars)


def gradient(
    hidden: Tensor, weight: Tensor, per_token: tuple[Any, ...], options: Options, out: Tensor
) -> Tensor:
    """The gradient at `hidden @ weight.T`, into `out`. `per_token` is as the loss takes it."""
    samples = labels.sample(hidden, weight, per_token[0], options)
    _project(hidden, weight, (*per_token, None), options, out)
    labels.store_gradients(out, samples, None, per_token, options)
    return out


def factors(
    hidden: Tensor,
    weight: Tensor,
    target: Tensor,
    normalizer: Tensor,
    samples: Tensor,
    options: Options,
    exponentials: Tensor,
) -> Tensor:
    """Edits the exponentials so that each row, times its factor, is the gradient of its loss.

    An ignored row is only left finite. If any row's anchor was too far from its peak, the whole
    gradient is computed again, and the factors are 1.
    """
    tokens, per_token = len(hidden), (target, None, normalizer, None, None)
    found, lost = samples.new_empty(tokens), samples.new_empty(tokens, dtype=torch.bool)
    scalars = tokens, options.scale, options.z_loss, _LANES
    _factor_launcher(-(-tokens // _LANES), (samples, normalizer, found, lost), scalars)
    again = lost.any()  # only the device knows, so the GEMM is always launched
    _project(hidden, weight, (*per_token, again), options, exponentials)
    labels.store_gradients(exponentials, samples, found.masked_fill_(again, 1), per_token, options)
    return found
