"""A whole pass through MoELayer. Its stages stay stock, for schedules that call them singly.

The router, the dispatch and the experts each serve on their own, where another of them cannot.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor

from ..._engine import Record
from ..._engine.stock import STOCK
from .._megatron.modes import is_traced, megatron
from .._megatron.tape import Part, tape_of
from . import dispatch, partial_graphs, router_cases, stock_cases
from .called_experts import CalledExperts
from .dispatch import Experts
from .local_experts import LocalExperts, why_not_these
from .router import route, routing_densely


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
            tape_of(self).calls_other_code(Part.OUTPUT, Part.PREACT)
            with _router_alone(self):
                return original(self, hidden_states, intermediate_tensors, padding_mask, **routing)
        if padding_mask is not None:
            padding_mask = padding_mask.transpose(0, 1).bool()
        compute = functools.partial(_compute, self, experts, record, routing)
        if self.moe_layer_recompute and self.training:
            checkpoint = megatron("tensor_parallel").checkpoint
            return checkpoint(compute, False, hidden_states, padding_mask), None
        return compute(hidden_states, padding_mask), None

    def _served(layer: Any, hidden_states: Tensor, staged: Any) -> Experts | None:
        if not record.enabled:
            return None
        reason = stock_cases.why_stock(original, layer, staged) or why_not_these(hidden_states)
        experts, own = LocalExperts(layer.experts, record, tape_of(layer)), None
        if not reason:
            own = experts.why_stock(hidden_states)
        if not record.takes(reason or (None if layer.config.cuda_graph_impl == "none" else own)):
            return None
        record.note(own, kind="the experts run their own code")
        return CalledExperts(layer.experts) if own else experts

    def _router_alone(layer: Any) -> Any:
        is_on = record.enabled and not STOCK.blocks and stock_cases.is_only_the_dispatch(layer)
        return routing_densely(layer.router, record) if is_on else contextlib.nullcontext()

    return forward


def _compute(
    layer: Any,
    experts: Experts,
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
    tape, dispatcher = tape_of(layer), layer.token_dispatcher
    if tape.wanted and _why_not_kept(layer, experts):
        tape.calls_other_code(Part.OUTPUT, Part.PREACT)

    def through_experts(hidden_states: Tensor, weights: Tensor) -> Tensor:
        return dispatch.through_experts(dispatcher, experts, hidden_states, weights, chosen, tape)

    output = tape.run(Part.OUTPUT, through_experts, hidden_states, weights)
    if config.moe_latent_size:
        if getattr(config, "moe_use_norm_before_up_proj", False):
            output = layer.fc2_norm(output)
        output, _ = layer.fc2_latent_proj(output)
    return output if shared is None else output + shared


def _why_not_kept(layer: Any, experts: Experts) -> Any:
    """A second pass keeps the first one's routing, and gets no values from the experts."""
    return (
        isinstance(experts, CalledExperts)
        or layer.config.moe_latent_size
        or layer.shared_expert_overlap
        or router_cases.why_users_code_decides(layer.router)
    )


def _replaying(router: Any, chosen: Tensor | None) -> Any:
    if chosen is None:
        return contextlib.nullcontext()
    replay = megatron("transformer.moe.router_replay").RouterReplay
    return replay.replay_indices_for_call(getattr(router, "router_replay", None), chosen)
