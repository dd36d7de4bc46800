"""Losses over a sharded vocabulary, and a gather for RL batches. They need torch, not Megatron."""

from ._cross_entropy import cross_entropy
from ._data_proto import all_gather_data_proto
from ._entropy import entropy, log_probs_and_entropy
from ._linear import linear_cross_entropy, linear_log_probs_and_entropy
from ._loss_module import CrossEntropyLoss

__all__ = [
    "CrossEntropyLoss",
    "all_gather_data_proto",
    "cross_entropy",
    "entropy",
    "linear_cross_entropy",
    "linear_log_probs_and_entropy",
    "log_probs_and_entropy",
]
