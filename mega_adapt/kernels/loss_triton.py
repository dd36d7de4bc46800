"""The Triton loss kernels under one name, mirroring `loss_torch`."""

from .loss_backward import gradient
from .loss_both import loss_and_gradient
from .loss_forward import combined_loss, shard_statistics, whole_loss

__all__ = ["combined_loss", "gradient", "loss_and_gradient", "shard_statistics", "whole_loss"]
