"""Losses over a sharded vocabulary, and a gather for RL batches. They need torch, not Megatron."""

from ._cross_entropy import cross_entropy
from ._data_proto import all_gather_data_proto
from ._loss_module import CrossEntropyLoss

__all__ = ["CrossEntropyLoss", "all_gather_data_proto", "cross_entropy"]
