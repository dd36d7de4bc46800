"""The `verify` setting: the kernel and Megatron's unfused functions get a copy of the logits."""

import sys
from typing import Any

import torch
from torch import Tensor

from ..._engine import Record, verification
from ...kernels.moe.routing_options import Routing, Statistics
from ...ops._difference import norm_difference, tolerance
from ...ops.moe.routing import choose_experts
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
    if not verification.is_due(record, router):
        return
    # Saved tensors must reach no hook: a checkpoint counts them, and its second pass is not due.
    unhooked = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor)
    with torch.inference_mode(False), torch.enable_grad(), unhooked:
        leaf = logits.detach().flatten(0, 1).clone().requires_grad_()
        padding = None if padding is None else padding.clone()
        taken, *ours = _by_kernel(leaf, bias, padding, how)
        routing_map, *stocks = _by_megatron(leaf, bias, padding, how)
        same = (taken == routing_map).all(1, keepdim=True) | ~leaf.isfinite().all(1, keepdim=True)
        rerouted = 1 - same.float().mean().item()
        verification.judge(record, "chosen experts", rerouted, _REROUTED + 1 / len(leaf))

        draw = torch.Generator(leaf.device).manual_seed(0)  # training's generators stay as they are
        pairs = [(ours[0] * same, stocks[0] * same), *zip(ours[1:], stocks[1:], strict=True)]
        for what, pair in zip(("weights", "summed scores", "z-losses"), pairs, strict=True):
            upstream = torch.empty_like(pair[0]).normal_(generator=draw)
            gradients = [torch.autograd.grad(y, leaf, upstream, retain_graph=True)[0] for y in pair]
            for name, (found, wanted) in ((what, pair), ("gradients", gradients)):
                difference = norm_difference(found.float(), wanted.float()).item()
                verification.judge(record, f"router's {name}", difference, tolerance(leaf.dtype))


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
