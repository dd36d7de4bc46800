"""The `verify` setting: the kernel and Megatron's unfused functions get a copy of the logits."""

import functools
import sys
from typing import Any

import torch
from torch import Tensor

from ..._engine import Record
from ...kernels.moe.routing_options import Routing, Statistics
from ...ops.moe.routing import choose_experts
from .._megatron import verify
from .router_cases import UTILS

# Where two scores lie within a rounding of each other, a token may go either way.
_REROUTED = 1e-3


def check(
    record: Record,
    router: Any,
    logits: Tensor,
    bias: Tensor | None,
    padding: Tensor | None,
    how: Routing,
) -> None:
    """It has no collective, and logs no loss."""
    if not verify.is_due(record, router):
        return
    with torch.inference_mode(False):  # autograd saves no tensor that was made inside it
        rows = logits.detach().flatten(0, 1).clone()
        given = bias, None if padding is None else padding.clone(), how
        same = _by_kernel(rows, *given)[0] == _by_megatron(rows, *given)[0]
        same = same.all(1, keepdim=True) | ~rows.isfinite().all(1, keepdim=True)
    verify.judge(record, "chosen experts", 1 - same.float().mean(), _REROUTED + 1 / len(rows))

    def one_result(route: Any, place: int, logits: Tensor) -> Tensor:
        return route(logits, *given)[place] * (same if place == 1 else 1)

    for place, what in enumerate(("weights", "summed scores", "z-losses"), 1):
        ours, stocks = (functools.partial(one_result, f, place) for f in (_by_kernel, _by_megatron))
        verify.compare(record, ours, stocks, [rows], (f"router's {what}", "router's gradients"))


def _by_kernel(logits: Tensor, bias: Any, padding: Any, how: Routing) -> tuple[Tensor, ...]:
    decision: Any = choose_experts(logits, bias, padding, how, Statistics(balance=True, z=True))
    chosen, tokens = decision.chosen.long(), len(logits) if padding is None else (~padding).sum()
    return (
        torch.zeros_like(logits, dtype=torch.bool).scatter(1, chosen, True),
        torch.zeros_like(logits, dtype=torch.float32).scatter(1, chosen, decision.weights),
        decision.shares.sum((0, 1)),
        decision.z.sum() / max(tokens, 1),
    )


def _by_megatron(logits: Tensor, bias: Any, padding: Any, how: Routing) -> tuple[Tensor, ...]:
    megatron, wide = sys.modules[UTILS], logits.float()
    probs, routing_map = megatron.topk_routing_with_score_function(
        wide,
        how.topk,
        use_pre_softmax=how.pre_softmax,
        num_groups=how.groups,
        group_topk=how.group_topk if how.groups > 1 else None,
        scaling_factor=how.scale,
        score_function=how.score,
        expert_bias=bias,
    )
    _, shares = megatron.compute_routing_scores_for_aux_loss(
        wide, how.topk, how.score, padding_mask=padding
    )
    return routing_map, probs, shares.sum(0), megatron.z_loss_func(wide, 1.0, padding)
