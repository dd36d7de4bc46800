"""Losses over a vocabulary that may be sharded across ranks. They need torch, not Megatron."""

from ._cross_entropy import cross_entropy
from ._loss_module import CrossEntropyLoss

__all__ = ["CrossEntropyLoss", "cross_entropy"]
