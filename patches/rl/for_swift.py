"""The log-probs and entropy of ms-swift's Megatron trainers."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from ..._engine import Record
from ...ops.rl import policy
from .._megatron.loss import tensor_parallel_group
from .serving import Choice, entropy_type


def log_probs_and_entropy(original: Callable[..., Any], record: Record) -> Callable[..., Any]:
    def compute_logps_and_entropy_from_logits(
        logits: Tensor, labels: Tensor, compute_entropy: bool = False, entropy_chunk_size: int = 512
    ) -> tuple[Tensor, Tensor | None]:
        group = tensor_parallel_group(None)

        def stock(logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor | None]:
            return original(logits, labels, compute_entropy, entropy_chunk_size)

        def ours(logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor | None]:
            log_probs, entropy = policy.from_logits(logits, labels, group)
            return log_probs, entropy.to(entropy_type(logits)) if compute_entropy else None

        return Choice(record, group, stock, ours).on_logits(logits, labels)

    return compute_logps_and_entropy_from_logits
