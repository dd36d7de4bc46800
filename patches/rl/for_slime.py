"""slime's log-probs and entropy."""

from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from torch import Tensor

from ..._engine import Record
from ...ops._collectives import Group
from ...ops.rl import policy
from .serving import Choice


def log_probs_and_entropy(original: Callable[..., Any], record: Record) -> Callable[..., Any]:
    def calculate_log_probs_and_entropy(
        logits: Tensor,
        tokens: Tensor,
        tp_group: Group,
        with_entropy: bool = False,
        chunk_size: int = -1,
        log_prob_keep_mask: Tensor | None = None,
        with_entropy_grad: bool = True,
    ) -> tuple[Tensor, Tensor | None]:
        group = dist.group.WORLD if tp_group is None else tp_group  # None outside a job

        def stock(logits: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor | None]:
            options = with_entropy, chunk_size, log_prob_keep_mask, with_entropy_grad
            return original(logits, tokens, tp_group, *options)

        def ours(logits: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor | None]:
            log_probs, entropy = policy.from_logits(logits, tokens, group)
            entropy = entropy if with_entropy_grad else entropy.detach()
            return log_probs.unsqueeze(-1), entropy if with_entropy else None

        reason = None if log_prob_keep_mask is None else "the call replays a top-p mask"
        return Choice(record, group, stock, ours, reason).on_logits(logits, tokens)

    return calculate_log_probs_and_entropy
