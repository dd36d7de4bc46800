"""Megatron's cross-entropy, as the features `losses`, `head` and `rl` all read it."""

import sys
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ...kernels.loss.options import Options
from ...ops._collectives import Group, shard_of
from ...ops._device import lacks_kernels
from .modes import is_batch_invariant

MTP = "megatron.core.transformer.multi_token_prediction"
_OBSERVED = ("output_logits", "mtp_logits")
_SERVED = ("native", "te")


def needs_stock_arithmetic(logits: Tensor) -> str | None:
    if not isinstance(logits, Tensor):  # our own check names the mistake
        return None
    if logits.dtype == torch.float64:
        return "the logits are float64"
    if is_batch_invariant():
        return "batch-invariant mode fixes the order of the sums"
    return lacks_kernels(logits)


def tensor_parallel_group(given: dist.ProcessGroup | None) -> dist.ProcessGroup:
    if given is not None:
        return given
    from megatron.core import parallel_state

    return parallel_state.get_tensor_model_parallel_group()


def options_of(width: int, group: Group, label_smoothing: float = 0) -> tuple[Options, Group]:
    if not 0 <= label_smoothing < 1:
        raise ValueError(f"label_smoothing must be at least 0 and below 1, not {label_smoothing}.")
    shard, shards = shard_of(group)
    vocab_size = width * shards
    # Megatron spreads the smoothing over the other labels only; torch includes the true one.
    smoothing = label_smoothing * vocab_size / max(vocab_size - 1, 1) if label_smoothing else None
    options = Options(vocab_size, width * shard, None, smoothing, None, None, None)
    return options, None if shards == 1 else group


def is_observed() -> bool:
    observation = sys.modules.get("megatron.core.tensor_observation")
    return observation is not None and any(map(observation.is_observing_tensor, _OBSERVED))


def chose_another_loss(self: Any, **_: Any) -> str | None:
    config = self.config
    if config.cross_entropy_loss_fusion and config.cross_entropy_fusion_impl not in _SERVED:
        return f"the model's cross_entropy_fusion_impl is {config.cross_entropy_fusion_impl}"
    return None
