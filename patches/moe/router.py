"""A router's decision, as each token's k weights and k expert ids.

Megatron's own `forward` runs, with its hooks, jitter and forced balancing. For that one call, our
kernel takes the place of its `routing` method. With or without it, a rank issues the collectives
that stock does, so ranks need not agree on which they use.
"""

import contextlib
import functools
from typing import Any

import torch
from torch import Tensor

from ..._engine import Record
from ...kernels.moe.routing_options import Routing, Statistics
from ...ops.moe.routing import choose_experts, from_dense, to_dense
from .._megatron.overrides import overriding
from .._megatron.routing import listeners
from . import router_cases, router_losses, router_verifying

_OWN_ROUTING = "the router's own routing is used"


def route(
    router: Any, hidden_states: Tensor, padding_mask: Tensor | None, record: Record, **more: Any
) -> tuple[Tensor, Tensor]:
    """Calls the router. Gives float32 weights, and int32 ids with -1 in an empty slot."""
    if reason := router_cases.why_stock(router):
        return _from_stock(router, router(hidden_states, padding_mask, **more), record, reason)
    with overriding(router, routing=functools.partial(_routing, router, record)):
        return router(hidden_states, padding_mask, **more)


def routing_densely(router: Any, record: Record) -> Any:
    """For a block in which Megatron calls the router, and wants [tokens, experts] matrices."""
    wants_ids = getattr(router, "_dense_route_indices_dtype", lambda: None)
    reason = router_cases.why_stock(router)
    if reason or wants_ids() is not None:
        record.note(reason or "the dispatcher takes expert ids from the router", kind=_OWN_ROUTING)
        return contextlib.nullcontext()

    def routing(logits: Tensor, padding_mask: Tensor | None = None, **more: Any) -> Any:
        if reason := router_cases.why_stock_for_call(router, logits, padding_mask):
            record.note(reason, kind=_OWN_ROUTING)
            return type(router).routing(router, logits, padding_mask=padding_mask, **more)
        decision = _by_our_kernel(router, record, logits, padding_mask, more)
        probs, routing_map = to_dense(*decision, logits.size(-1))
        return probs.to(logits.dtype).contiguous(), routing_map.contiguous()

    return overriding(router, routing=routing)


def _routing(
    router: Any, record: Record, logits: Tensor, padding_mask: Tensor | None = None, **more: Any
) -> tuple[Tensor, Tensor]:
    if reason := router_cases.why_stock_for_call(router, logits, padding_mask):
        dense = type(router).routing(router, logits, padding_mask=padding_mask, **more)
        return _from_stock(router, dense, record, reason)
    return _by_our_kernel(router, record, logits, padding_mask, more)


def _by_our_kernel(
    router: Any, record: Record, logits: Tensor, padding_mask: Tensor | None, more: dict[str, Any]
) -> tuple[Tensor, Tensor]:
    record.note(kind=_OWN_ROUTING)
    how = _options(router)
    # A checkpoint's first pass has no gradients, so each token counts once, as in Megatron.
    counting = torch.is_grad_enabled()
    training = counting and router.training
    wanted = Statistics(
        balance=training and router.is_aux_loss_enabled(),
        z=training and router.config.moe_z_loss_coeff is not None,
        load=counting and router.enable_expert_bias,
        rows=logits.size(1) if router.get_aux_loss_coeff("seq_aux_loss") else 1,
    )
    bias = None if how.score == "softmax" else router.expert_bias
    padding = None if padding_mask is None else padding_mask.reshape(-1)
    router_verifying.check(record, router, logits, bias, padding, how)
    decision = choose_experts(logits, bias, padding, how, wanted)

    weights = router_losses.attach(router, decision, logits.shape, padding, more)
    if decision.load is not None:
        router.local_tokens_per_expert.add_(decision.load.sum((0, 1)))
    for listener in listeners:
        listener(router)
    return weights, decision.chosen


def _options(router: Any) -> Routing:
    config = router.config
    return Routing(
        router.topk,
        router.score_function,
        bool(config.moe_router_pre_softmax),
        config.moe_router_num_groups if config.moe_router_group_topk else 1,
        config.moe_router_group_topk or 1,
        float(config.moe_router_topk_scaling_factor or 1),
    )


def _from_stock(
    router: Any, dense: tuple[Tensor, Tensor], record: Record, reason: str
) -> tuple[Tensor, Tensor]:
    record.note(reason, kind=_OWN_ROUTING)
    return from_dense(*dense, router.config.moe_router_topk)
