"""A whole pass through MoELayer. Its stages stay stock, for schedules that call them singly."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor

from ..._engine import Record
from .._megatron.modes import is_traced, megatron
from . import dispatch, partial_graphs, stock_cases
from .local_experts import LocalExperts
from .router import route


def in_one_pass(original: Callable[..., Any], record: Record) -> Callable[..., Any]:
    def forward(
        self: Any,
        hidden_states: Tensor,
        intermediate_tensors: Any,
        padding_mask: Tensor | None,
        **routing: Any,
    ) -> Any:
        if is_traced(record):
            return original(self, hidden_states, intermediate_tensors, padding_mask, **routing)
        if partial_graphs.end_before(self) and record.takes():
            return [hidden_states]
        experts = _served(self, hidden_states, intermediate_tensors)
        partial_graphs.remember(self, experts is not None)
        if experts is None:
            return original(self, hidden_states, intermediate_tensors, padding_mask, **routing)
        if padding_mask is not None:
            padding_mask = padding_mask.transpose(0, 1).bool()
        compute = functools.partial(_compute, self, experts, record, routing)
        if self.moe_layer_recompute and self.training:
            checkpoint = megatron("tensor_parallel").checkpoint
            return checkpoint(compute, False, hidden_states, padding_mask), None
        return compute(hidden_states, padding_mask), None

    def _served(layer: Any, hidden_states: Tensor, staged: Any) -> LocalExperts | None:
        if not record.enabled:
            return None
        if reason := stock_cases.why_stock(original, layer, staged):
            record.takes(reason)
            return None
        experts = LocalExperts(layer.experts, record)
        return experts if record.takes(experts.why_stock(hidden_states)) else None

    return forward


def _compute(
    layer: Any,
    experts: LocalExperts,
    record: Record,
    routing: dict[str, Any],
    hidden_states: Tensor,
    padding_mask: Tensor | None,
) -> Tensor:
    config, routing = layer.config, dict(routing)
    shared = layer.shared_experts_compute(hidden_states)
    with _replaying(layer.router, routing.pop("replay_topk_idx", None)):
        weights, chosen = route(layer.router, hidden_states, padding_mask, record, **routing)
    if config.moe_latent_size:
        hidden_states, _ = layer.fc1_latent_proj(hidden_states)
    output = dispatch.through_experts(
        layer.token_dispatcher, experts, hidden_states, weights, chosen
    )
    if config.moe_latent_size:
        if getattr(config, "moe_use_norm_before_up_proj", False):
            output = layer.fc2_norm(output)
        output, _ = layer.fc2_latent_proj(output)
    return output if shared is None else output + shared


def _replaying(router: Any, chosen: Tensor | None) -> Any:
    if chosen is None:
        return contextlib.nullcontext()
    replay = megatron("transformer.moe.router_replay").RouterReplay
    return replay.replay_indices_for_call(getattr(router, "router_replay", None), chosen)
