"""The entropy functions that `megatron.core.tensor_parallel` gains."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch.distributed as dist
from torch import Tensor

from ... import ops
from ..._engine import Record
from .._megatron.loss import tensor_parallel_group


def alone(_: ModuleType, record: Record) -> Callable[..., Tensor]:
    def vocab_parallel_entropy(
        vocab_parallel_logits: Tensor, *, group: dist.ProcessGroup | None = None, **options: Any
    ) -> Tensor:
        """`mega_adapt.ops.entropy`, over the tensor-parallel group by default."""
        return ops.entropy(vocab_parallel_logits, group=tensor_parallel_group(group), **options)

    return vocab_parallel_entropy


def with_log_probs(_: ModuleType, record: Record) -> Callable[..., tuple[Tensor, Tensor]]:
    def vocab_parallel_log_probs_and_entropy(
        vocab_parallel_logits: Tensor,
        target: Tensor,
        *,
        group: dist.ProcessGroup | None = None,
        **options: Any,
    ) -> tuple[Tensor, Tensor]:
        """`mega_adapt.ops.log_probs_and_entropy`, over the tensor-parallel group by default."""
        group = tensor_parallel_group(group)
        return ops.log_probs_and_entropy(vocab_parallel_logits, target, group=group, **options)

    return vocab_parallel_log_probs_and_entropy
