"""The labels' logits and gradients, in kernels of their own, so no tile searches for them."""

from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from ..gemm.main_loop import gathered, main_loop
from ..launch import Launcher
from ..loss.backward import gradient_of
from ..loss.logits import EXACT, is_ignored
from ..loss.options import Options
from . import tiles
from .tiles import BLOCK_K, rounded

_LANES = 64  # the fewest rows for which a GEMM takes the tiles' instruction


@tiles.kernel
def _sample_kernel(
    hidden: tl.tensor,
    weight: tl.tensor,
    target: tl.tensor,
    samples: tl.tensor,
    tokens: tl.tensor,
    choices: tl.tensor,
    shard_start: tl.tensor,
    SIZE: tl.constexpr,
    UNROUNDED: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """Projects a few rows on each other's labels. It sums in the tiles' order, for their bits."""
    lanes = tl.arange(0, LANES)
    rows = tl.minimum(tl.program_id(0).to(tl.int64) * LANES + lanes, tokens - 1)
    # Another shard's label, or an ignored one, stands for some column of this shard.
    columns = ((tl.load(target + rows).to(tl.int64) - shard_start) % choices + choices) % choices
    sums = main_loop(
        gathered, (hidden, rows), gathered, (weight, columns), 0, SIZE, LANES, LANES, BLOCK_K
    )
    logits = rounded(sums, hidden.dtype.element_ty, UNROUNDED)
    own = lanes[:, None] == lanes[None, :]
    tl.store(samples + 2 * rows, tl.sum(tl.where(own, logits, 0.0), 1))
    tl.store(samples + 2 * rows + 1, tl.max(logits, 1))


@tiles.kernel
def _label_gradient_kernel(
    out: tl.tensor,
    samples: tl.tensor,
    factors: tl.tensor,
    target: tl.tensor,
    temperature: tl.tensor,
    normalizer: tl.tensor,
    upstream: tl.tensor,
    entropy_upstream: tl.tensor,
    tokens: tl.tensor,
    width: tl.tensor,
    vocab_size: tl.tensor,
    shard_start: tl.tensor,
    ignore_index: tl.tensor,
    scale: tl.tensor,
    z_loss: tl.tensor,
    LANES: tl.constexpr,
) -> None:
    rows = tl.minimum(tl.program_id(0).to(tl.int64) * LANES + tl.arange(0, LANES), tokens - 1)
    if temperature is not None:
        scale = scale / tl.load(temperature + rows)
    label = tl.load(target + rows)
    column = label - shard_start
    entry = gradient_of(
        tl.load(samples + 2 * rows), rows, column.to(tl.int32), target, normalizer, upstream,
        entropy_upstream, vocab_size, shard_start, ignore_index, None, scale, None, z_loss,
    )  # fmt: skip
    if factors is not None:
        entry /= tl.load(factors + rows)
    here = (column >= 0) & (column < width) & ~is_ignored(label, ignore_index)
    tl.store(out + rows * width + column, entry, here)


_sample_launcher = Launcher(_sample_kernel, num_warps=4, num_stages=6, **EXACT)
_gradient_launcher = Launcher(_label_gradient_kernel, num_warps=2, **EXACT)


def sample(hidden: Tensor, weight: Tensor, target: Tensor, options: Options) -> Tensor:
    """Two logits of each row: its label's, and the highest of a few that include it."""
    (tokens, size), choices = hidden.shape, max(tiles.real_width_of(weight, options), 1)
    samples = hidden.new_empty((tokens, 2), dtype=torch.float32)
    scalars = tokens, choices, options.shard_start, size, options.unrounded, _LANES
    _sample_launcher(-(-tokens // _LANES), (hidden, weight, target, samples), scalars)
    return samples


def store_gradients(
    out: Tensor,
    samples: Tensor,
    factors: Tensor | None,
    per_token: tuple[Any, ...],
    options: Options,
) -> None:
    """Replaces each label's entry. Its p - 1 is formed in fp32, and divided by the row's factor."""
    vocabulary = options.vocab_size, options.shard_start, options.ignore_index
    scalars = *out.shape, *vocabulary, options.scale, options.z_loss, _LANES
    _gradient_launcher(-(-len(out) // _LANES), (out, samples, factors, *per_token), scalars)
