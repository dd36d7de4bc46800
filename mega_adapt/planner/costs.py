"""Predicts the time of each part of a model, forward and backward, on one H100 in bf16.

A part's time is its GEMMs, its attention and its memory traffic, each over a rate. The
rates are fitted to a profile of `benchmarks.training.step`. Communication is left out.

These rates are frozen. A change would move `auto` splits, and some checkpoints load only under the
split that they were saved with.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

_PRODUCT_FLOPS = 750e12
_ATTENTION_FLOPS = 280e12
_BYTES_PER_SECOND = 3e12
# Bytes moved per token and channel by everything but the GEMMs.
_HIDDEN_BYTES = 160  # norms, residuals and rotary positions
_FFN_BYTES = 27  # the activation
_ROUTING_BYTES = 24  # a token's way to one expert and back
_LOGIT_BYTES = 6  # the loss's three passes


@dataclass(frozen=True)
class Shape:
    hidden: int
    attention_weights: int  # of all its projections
    attention_width: int  # heads times the mean of the key's and the value's size
    ffn: int
    gated: bool
    vocab: int
    seq_length: int
    is_moe: Sequence[bool]  # by layer
    noop_layers: frozenset[int] = frozenset()
    experts: int = 0
    top_k: int = 0
    expert_ffn: int = 0
    shared_ffn: int = 0
    mtp_layers: int = 0
    recomputed: bool = False  # every layer runs forward twice


class Costs(NamedTuple):
    """Whole numbers, so that equal loads compare equal. `predict` gives picoseconds per token."""

    layers: Sequence[int]
    head: int  # with the loss and MTP: all that the last chunk has beside its layers


def predict(shape: Shape) -> Costs:
    dense, moe = (_layer_seconds(shape, is_moe) for is_moe in (False, True))
    seconds = [moe if is_moe else dense for is_moe in shape.is_moe]
    head = _gemm_seconds(shape.hidden * shape.vocab) + _traffic(_LOGIT_BYTES * shape.vocab)
    # Each MTP depth joins two streams, runs a layer like the last one, and runs the head again.
    depth = _gemm_seconds(2 * shape.hidden**2) + seconds[-1] + head
    layers = [0.0 if i in shape.noop_layers else each for i, each in enumerate(seconds)]
    return Costs([_whole(each) for each in layers], _whole(head + shape.mtp_layers * depth))


def _layer_seconds(shape: Shape, is_moe: bool) -> float:
    ffn = shape.top_k * shape.expert_ffn + shape.shared_ffn if is_moe else shape.ffn
    weights = shape.attention_weights + (2 + shape.gated) * shape.hidden * ffn
    moved = _HIDDEN_BYTES * shape.hidden + _FFN_BYTES * ffn
    if is_moe:
        weights += shape.hidden * shape.experts
        moved += _ROUTING_BYTES * shape.hidden * shape.top_k
    # Two GEMMs with half of the sequence, as attention is causal.
    attention = 6 * shape.seq_length * shape.attention_width / _ATTENTION_FLOPS
    seconds = _gemm_seconds(weights) + attention + _traffic(moved)
    return seconds * 4 / 3 if shape.recomputed else seconds


def _gemm_seconds(weights: int) -> float:
    """A multiply and an add per weight in forward, and twice that in backward."""
    return 6 * weights / _PRODUCT_FLOPS


def _traffic(moved_bytes: int) -> float:
    return moved_bytes / _BYTES_PER_SECOND


def _whole(seconds: float) -> int:
    return round(seconds * 1e12)
