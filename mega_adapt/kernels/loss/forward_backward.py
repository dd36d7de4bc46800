"""Forward and backward of unsharded logits in one launch, for an upstream that is known ahead.

A program scans its row, then overwrites it from the end. The second read mostly finds the row in
the L2 cache, so memory sees little more than one read and one write.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..launch import Launcher
from . import options as layout
from .backward import gradient, gradient_of
from .forward import CHECKED, scan_kernel, whole_loss
from .options import Options

# So wide that few rows are under way at a time. More would not fit the cache.
_PER_LANE, _WARPS = 4, 16 if torch.version.hip else 32  # 1024 threads, as AMD's warps have 64
# Shorter rows measured no faster than two launches, and fp32 ones would crowd the cache.
_NARROWEST = 100_000


@triton.jit(do_not_specialize_on_alignment=["target", "upstream"])
def _forward_backward_kernel(
    logits: tl.tensor,
    target: tl.tensor,
    upstream: tl.tensor,
    loss: tl.tensor,
    normalizer: tl.tensor,
    width: tl.tensor,
    vocab_size: tl.tensor,
    ignore_index: tl.tensor,
    smoothing: tl.tensor,
    scale: tl.tensor,
    softcap: tl.tensor,
    z_loss: tl.tensor,
    PADDED: tl.constexpr,
    PER_LANE: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    scan_kernel(
        logits, target, None, None, loss, normalizer, None, None, width, None, width,
        vocab_size, 0, ignore_index, smoothing, scale, softcap, z_loss,
        False, PADDED, PER_LANE, LANES,
    )  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    logits += row * width
    start = (width - 1) // (PER_LANE * LANES) * (PER_LANE * LANES)
    tile = tl.arange(0, PER_LANE * LANES)
    ahead = tl.load(logits + start + tile, start + tile < width, 0.0, eviction_policy="evict_first")
    tl.debug_barrier()  # one thread stored the normalizer, and all of them read it
    while start >= 0:
        columns, values = start + tile, ahead
        start -= PER_LANE * LANES
        more = start + 0 * tile >= 0  # Triton 3.9's interpreter cannot broadcast a scalar mask
        ahead = tl.load(logits + start + tile, more, 0.0, eviction_policy="evict_first")
        result = gradient_of(
            values, row, columns, target, normalizer, upstream, None,
            vocab_size, 0, ignore_index, smoothing, scale, softcap, z_loss,
        )  # fmt: skip
        tl.store(logits + columns, result, columns < width, eviction_policy="evict_first")


_launcher = Launcher(_forward_backward_kernel, num_warps=_WARPS, **CHECKED)


def loss_and_gradient(logits: Tensor, target: Tensor, upstream: Tensor, options: Options) -> Tensor:
    """The loss of contiguous [tokens, vocabulary] logits, which then hold their gradient."""
    tokens, width = logits.shape
    if width < _NARROWEST or logits.dtype == torch.float32:
        loss, normalizer, _ = whole_loss(logits, target, None, None, options)
        gradient(logits, (target, None, normalizer, upstream, None), options, overwrite=True)
        return loss
    loss, normalizer = upstream.new_empty(tokens), upstream.new_empty(tokens, layout.NORMALIZER)
    terms = options.ignore_index, options.smoothing, options.scale, options.softcap, options.z_loss
    tile = width > options.vocab_size, _PER_LANE, 256 * _WARPS
    scalars = width, options.vocab_size, *terms, *tile
    _launcher(tokens, (logits, target, upstream, loss, normalizer), scalars)
    return loss
