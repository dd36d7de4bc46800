"""Predicts each pipeline rank's peak memory, for bf16 weights, fp32 gradients and Adam."""

import itertools
from typing import NamedTuple

from . import splits
from .costs import Costs, Shape
from .schedule import passes
from .splits import Split

CARD_BYTES = 79 * 2**30  # what an H100 offers
_WEIGHT_BYTES, _ADAM_BYTES = 2 + 4, 12  # with the gradient; with the fp32 weight


class Sharing(NamedTuple):
    """How many GPUs of a stage divide each thing."""

    weights: int = 1
    experts: int = 1
    adam: int = 1  # of the weights that are not experts'
    experts_adam: int = 1
    tokens: int = 1


def peaks(
    split: Split,
    shape: Shape,
    sharing: Sharing,
    tokens: int,
    microbatches: int,
    tied: bool = False,
    most_logit_bytes: float = float("inf"),
) -> list[float]:
    """In bytes. `tokens` is the size of a microbatch."""
    ranks, chunks, share = len(split), len(split[0]), tokens / sharing.tokens
    kinds = [None if i in shape.noop_layers else moe for i, moe in enumerate(shape.is_moe)]
    state = [0 if moe is None else _layer_state(shape, moe, sharing) for moe in kinds]
    whole = [0 if moe is None else round(share * _layer_activations(shape, moe)) for moe in kinds]
    kept = [min(each, round(share * 2 * shape.hidden)) for each in whole]

    table = _state(shape.hidden * shape.vocab, sharing.weights, sharing.adam)
    tables = 0 if tied and ranks == 1 else 1 + (shape.mtp_layers > 0 and ranks > 1 and not tied)
    logits = round(min(share * 2 * shape.vocab, most_logit_bytes))
    head = Costs(state, tables * table + shape.mtp_layers * state[-1])
    resident = [sum(row) for row in splits.loads(split, head)]
    resident[0] += table

    of_head = logits + shape.mtp_layers * (logits + whole[-1])
    saved = splits.loads(split, Costs(kept if shape.recomputed else whole, of_head))
    found = []
    for rank in range(ranks):
        changes = (
            saved[rank][place // ranks] * (-1 if backward else 1)
            for backward, _, place in passes(rank, ranks, chunks, microbatches)
        )
        running_again = max(whole) if shape.recomputed else 0
        found.append(float(resident[rank] + max(itertools.accumulate(changes)) + running_again))
    return found


def _state(weights: int, owners: int, adam_owners: int) -> int:
    return round(weights / owners * (_WEIGHT_BYTES + _ADAM_BYTES / adam_owners))


def _layer_state(shape: Shape, is_moe: bool, sharing: Sharing) -> int:
    per_channel = (2 + shape.gated) * shape.hidden
    dense = shape.attention_weights + per_channel * (shape.shared_ffn if is_moe else shape.ffn)
    experts = per_channel * shape.expert_ffn * shape.experts * is_moe
    return _state(dense, sharing.weights, sharing.adam) + _state(
        experts, sharing.experts, sharing.experts_adam
    )


def _layer_activations(shape: Shape, is_moe: bool) -> float:
    """Bytes per token that Transformer Engine's layer keeps for backward."""
    norms = 4 * shape.hidden  # each of the two keeps its input and its output
    attention = shape.attention_weights / shape.hidden  # queries, keys, values and the output
    ffn = shape.top_k * shape.expert_ffn + shape.shared_ffn if is_moe else shape.ffn
    routed = 2 * shape.hidden * shape.top_k * is_moe  # into and out of each expert
    return 2 * (norms + attention + (2 + shape.gated) * ffn + routed)
