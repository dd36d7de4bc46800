"""Which experts each token goes to, and with what weights."""

from typing import Any

import torch
from torch import Tensor

from ...kernels.internals import assert_on_device, bare_apply
from ...kernels.moe import routing_in_torch
from ...kernels.moe.routing_options import Decision, Routing, Statistics
from .._device import kernels_for


class RoutingFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        logits: Tensor,
        bias: Tensor | None,
        padding: Tensor | None,
        how: Routing,
        wanted: Statistics,
    ) -> Any:
        decision = kernels_for("moe", logits).choose_experts(logits, bias, padding, how, wanted)
        ctx.save_for_backward(logits, padding, decision.chosen)
        ctx.set_materialize_grads(False)
        ctx.options = how, wanted.rows
        return tuple(decision)

    @staticmethod
    def backward(ctx: Any, *upstream: Any) -> Any:
        (logits, padding, chosen), (d_weights, _, d_shares, _, d_z, _) = ctx.saved_tensors, upstream
        if d_weights is None:
            d_weights = torch.zeros_like(chosen, dtype=torch.float32)
        # Gradients are on here only under `create_graph`.
        kernels = routing_in_torch if torch.is_grad_enabled() else kernels_for("moe", logits)
        gradients = d_weights, d_shares, d_z
        d_logits = kernels.choose_experts_backward(
            logits, padding, chosen, *gradients, *ctx.options
        )
        return d_logits, None, None, None, None


_apply = bare_apply(RoutingFunction)


def choose_experts(
    logits: Tensor, bias: Tensor | None, padding: Tensor | None, how: Routing, wanted: Statistics
) -> Decision:
    """`bias` is float32, and `padding` has a bool for each token.

    The parts of a sum are there only to be added up: over the blocks, and for `z` the rows too.
    """
    padding = None if padding is None else padding.contiguous()
    return Decision(*_apply(logits.contiguous(), bias, padding, how, wanted))


def from_dense(probs: Tensor, routing_map: Tensor, topk: int) -> tuple[Tensor, Tensor]:
    """Weights and ids from [tokens, experts] matrices. The map decides, as a weight may be zero."""
    # One slot more shows whether a token has too many, without the host waiting to count them.
    taken, chosen = routing_map.to(torch.uint8).topk(min(topk + 1, routing_map.size(1)))
    assert_on_device(
        ~taken[:, topk:].any().bool(),
        "The router gave a token more than moe_router_topk experts. Set MEGA_ADAPT_DISABLE=moe.",
    )
    taken, chosen = taken[:, :topk].bool(), chosen[:, :topk]
    return probs.gather(1, chosen).float().where(taken, 0.0), chosen.int().where(taken, -1)


def to_dense(weights: Tensor, chosen: Tensor, experts: int) -> tuple[Tensor, Tensor]:
    """The reverse. The empty slots go to a first column, which is cut off."""
    shape, columns = (len(chosen), 1 + experts), chosen.long() + 1
    routing_map = chosen.new_zeros(shape, dtype=torch.bool).scatter_(1, columns, True)
    return weights.new_zeros(shape).scatter(1, columns, weights)[:, 1:], routing_map[:, 1:]
