"""Losses over a sharded vocabulary, and a gather for RL batches. They need torch, not Megatron."""

from .head.linear import linear_cross_entropy, linear_log_probs_and_entropy
from .loss.cross_entropy import cross_entropy, entropy, log_probs_and_entropy
from .loss.module import CrossEntropyLoss
from .rl.data_proto import all_gather_data_proto

__all__ = [
    "CrossEntropyLoss",
    "all_gather_data_proto",
    "cross_entropy",
    "entropy",
    "linear_cross_entropy",
    "linear_log_probs_and_entropy",
    "log_probs_and_entropy",
]
