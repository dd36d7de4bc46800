"""The Triton loss kernels under one name, as in_torch.py offers their twins."""

from .backward import gradient
from .forward import combined_loss, shard_statistics, whole_loss
from .forward_backward import loss_and_gradient

__all__ = ["combined_loss", "gradient", "loss_and_gradient", "shard_statistics", "whole_loss"]
