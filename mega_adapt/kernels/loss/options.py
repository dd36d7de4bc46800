"""What the loss kernels and their torch twins agree on."""

from typing import NamedTuple

import torch
from torch import Tensor

Results = tuple[Tensor, Tensor, Tensor | None]  # the loss, its normalizer and the entropy


class Options(NamedTuple):
    """The loss to compute. A term that is None is left out of the compiled kernel."""

    vocab_size: int  # over all shards, without padding
    shard_start: int  # the vocabulary index of this shard's first column
    ignore_index: int | None  # None ignores every negative label
    smoothing: float | None
    scale: float | None  # never None beside a temperature per token
    softcap: float | None
    z_loss: float | None
    entropy: bool = False  # whether the entropy is a second result
    unrounded: bool = False  # whether a head's logits stay in fp32, whatever its operands' type

    @property
    def terms(self) -> tuple[object, ...]:
        """The fields up to `z_loss`, in the order that the kernels take them."""
        return self[:7]


# The fp32 statistics of one row of one shard, which the shards exchange.
PEAK = 0  # max x
TOTAL = 1  # sum exp(x - peak)
MOMENT = 2  # sum exp(x - peak) * (peak - x), for the entropy
PICKED = 3  # the label's x, or 0 if another shard holds it
GAP = 4  # sum (peak - x) / vocab_size, for smoothing
WIDTH = 5  # the shard's columns, so that every rank notices uneven shards
FAULT = 6  # 1 for a bad label and 2 for a bad temperature, so that every rank raises
STATISTICS = 7

# Backward needs the first three, taken over all shards. Folding them into one logsumexp would
# round log(total) away when the peak is large.
NORMALIZER = 3

# The peak of a row that holds only -inf. It is finite, so that x - peak is never NaN.
LOWEST = torch.finfo(torch.float32).min

# exp(-FAR) is 0 in fp32. Distances are cut to it, so that a masked logit adds 0 * FAR, not NaN.
FAR = 200.0

UNEVEN_SHARDS = (
    "mega_adapt cross-entropy: the ranks hold vocabulary shards of different widths. "
    "Pad them to one width and pass vocab_size. Or one rank alone has patched Transformer "
    "Engine's loss."
)
LABEL_OUT_OF_RANGE = (
    "mega_adapt cross-entropy: a label is outside the vocabulary. "
    "Check the tokenizer against the vocabulary size, and ignore_index."
)
BAD_TEMPERATURE = "mega_adapt: temperature must be positive and finite, except at ignored tokens."


def is_ignored(target: Tensor, options: Options) -> Tensor:
    return target < 0 if options.ignore_index is None else target == options.ignore_index


def faults(target: Tensor, temperature: Tensor | None, options: Options) -> Tensor:
    found = ((target < 0) | (target >= options.vocab_size)).float()
    if temperature is not None:
        found = found.where((temperature > 0) & temperature.isfinite(), 2)
    return found.masked_fill(is_ignored(target, options), 0)
