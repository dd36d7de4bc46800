"""The Triton loss kernels under one name, mirroring `loss_torch`."""

from .backward import gradient
from .both import loss_and_gradient
from .forward import combined_loss, shard_statistics, whole_loss

__all__ = ["combined_loss", "gradient", "loss_and_gradient", "shard_statistics", "whole_loss"]
