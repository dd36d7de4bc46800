"""Takes each token to the ranks of its experts, and brings the results back.

Every collective here is the one that Megatron's dispatcher issues at the same point, with the same
sizes, types and meaning, and their backward passes come in the same order. So all ranks arrive,
whether they run this or stock.
"""

import inspect
from typing import Any

import torch
from torch import Tensor

from ...ops.moe.routing import from_dense, to_dense
from ...ops.moe.sorting import combine_rows, gather_rows, gather_weights, sort_by_expert
from .._megatron.modes import megatron
from .._megatron.tape import Tape
from .called_experts import CalledExperts, router_type
from .local_experts import LocalExperts

Experts = LocalExperts | CalledExperts


def through_experts(
    dispatcher: Any,
    experts: Experts,
    hidden_states: Tensor,
    weights: Tensor,
    chosen: Tensor,
    tape: Tape,
) -> Tensor:
    """The weighted sum of each token's experts, plus any shared experts that overlap with them."""
    if dispatcher.ep_size * dispatcher.tp_size == 1:
        way = _on_this_rank
    elif type(dispatcher).__name__ == "MoEAllGatherTokenDispatcher":
        way = _by_all_gather
    else:
        way = _by_all_to_all
    output = way(dispatcher, experts, hidden_states, weights, chosen, tape).view(
        hidden_states.shape
    )
    shared = dispatcher.shared_experts
    return output if shared is None else output + shared.get_output()


def _on_this_rank(
    dispatcher: Any,
    experts: Experts,
    hidden_states: Tensor,
    weights: Tensor,
    chosen: Tensor,
    tape: Tape,
) -> Tensor:
    if (shared := dispatcher.shared_experts) is not None:
        shared.pre_forward_comm(hidden_states)
        shared.linear_fc1_forward_and_act()
    output = experts(hidden_states.flatten(0, -2), weights, chosen)
    if shared is not None:
        shared.linear_fc2_forward()
        shared.post_forward_comm()
    return output


def _by_all_to_all(
    dispatcher: Any,
    experts: Experts,
    hidden_states: Tensor,
    weights: Tensor,
    chosen: Tensor,
    tape: Tape,
) -> Tensor:
    stock, shared = megatron("transformer.moe.token_dispatcher"), dispatcher.shared_experts
    ep, tp, local = dispatcher.ep_size, dispatcher.tp_size, dispatcher.num_local_experts
    ep_rank, tp_rank = dispatcher.local_expert_indices[0] // local, dispatcher.tp_rank
    sorting = sort_by_expert(chosen, ep * local)
    counts = _gathered(sorting.counts.long(), dispatcher.tp_ep_group)
    # By the sender's tensor-parallel rank and expert rank, then the receiver and its expert.
    counts = counts.view(ep, tp, ep, local).transpose(0, 1)
    sizes = counts.sum(3).to("cpu", non_blocking=True)
    sizes_arrived = torch.cuda.current_stream().record_event()

    if shared is not None:
        shared.pre_forward_comm(hidden_states)
    rows = gather_rows(hidden_states.flatten(0, -2), sorting)
    wire_type = router_type(dispatcher.config, hidden_states)
    row_weights = gather_weights(weights, sorting).view(-1).to(wire_type)
    sizes_arrived.synchronize()  # the layer's one wait, behind which the GPU gathers the rows
    sent, arriving = sizes[tp_rank, ep_rank].tolist(), sizes[:, :, ep_rank].tolist()
    received, by_shard = arriving[tp_rank], list(map(sum, arriving))
    if sum(sent) < len(rows):  # a hook on the router left slots empty
        rows, row_weights = rows[: sum(sent)], row_weights[: sum(sent)]

    _hold_back(shared)
    rows = _all_to_all(dispatcher, rows, received, sent)
    # Releases differ in where this goes, and that decides the order of backward's collectives.
    if early := shared is not None and _overlaps_dispatch(dispatcher):
        shared.linear_fc1_forward_and_act(rows)
    row_weights = _all_to_all(dispatcher, row_weights, received, sent)
    if shared is not None and not early:
        shared.linear_fc1_forward_and_act(rows)
    if tp > 1:  # each shard of an expert needs all of its rows
        rows = _gathered(rows, dispatcher.tp_group, output_split_sizes=by_shard)
        row_weights = _gathered(row_weights, dispatcher.tp_group, output_split_sizes=by_shard)

    def rows_again(hidden_states: Tensor, _: Tensor) -> Tensor:
        rows = gather_rows(hidden_states.flatten(0, -2), sorting)[: sum(sent)]
        rows = _all_to_all(dispatcher, rows, received, sent)
        return _gathered(rows, dispatcher.tp_group, output_split_sizes=by_shard) if tp > 1 else rows

    tape.can_remake(rows, rows_again)
    # The rows stay as they came, in a run for each sender and expert.
    run_of_row = counts[:, :, ep_rank].flatten()
    run_of_row = torch.repeat_interleave(run_of_row, output_size=len(rows))
    rows = experts(rows, row_weights.float()[:, None], run_of_row[:, None] % local)

    if tp > 1:
        rows = stock.reduce_scatter_to_sequence_parallel_region(
            rows.to(wire_type), group=dispatcher.tp_group, input_split_sizes=by_shard
        ).to(rows.dtype)
    _hold_back(shared)
    rows = _all_to_all(dispatcher, rows, sent, received)
    if shared is not None:
        shared.linear_fc2_forward(rows)
        shared.post_forward_comm()
    return combine_rows(rows, sorting)


def _by_all_gather(
    dispatcher: Any,
    experts: Experts,
    hidden_states: Tensor,
    weights: Tensor,
    chosen: Tensor,
    tape: Tape,
) -> Tensor:
    stock, group = megatron("transformer.moe.token_dispatcher"), dispatcher.tp_ep_group
    first, local = dispatcher.local_expert_indices[0], dispatcher.num_local_experts
    wire_type = router_type(dispatcher.config, hidden_states)
    probs, routing_map = to_dense(weights, chosen, dispatcher.ep_size * local)
    routing_map = _gathered(routing_map, group)[:, first : first + local]
    probs = _gathered(probs.to(wire_type), group)[:, first : first + local]
    tokens = _gathered(hidden_states.flatten(0, -2), group)
    weights, chosen = from_dense(probs, routing_map, chosen.size(1))

    # Most slots may be for other ranks, and one wait spares us keeping memory for them.
    count = int(routing_map.sum()) if dispatcher.ep_size > 1 else None
    if count is None or count >= len(tokens):
        tape.can_remake(tokens, lambda x, _: _gathered(x.flatten(0, -2), group))
        output = experts(tokens, weights, chosen, count)
    else:  # backward then keeps these rows, and not all the tokens
        sorting = sort_by_expert(chosen, local)
        expert_of_row = chosen.flatten()[sorting.slot_of_row[:count], None]
        rows = gather_rows(tokens, sorting, count)
        tape.can_remake(
            rows, lambda x, _: gather_rows(_gathered(x.flatten(0, -2), group), sorting, count)
        )
        rows = experts(rows, gather_weights(weights, sorting, count), expert_of_row)
        output = combine_rows(rows, sorting)
    summed = stock.reduce_scatter_to_sequence_parallel_region(output.to(wire_type), group=group)
    return summed.to(output.dtype)  # type: ignore[no-any-return]


def _hold_back(shared: Any) -> None:
    """From 0.18, the shared experts' next GEMM waits to run beside the all-to-all."""
    if hasattr(shared, "wait_current_stream"):
        shared.wait_current_stream()


def _overlaps_dispatch(dispatcher: Any) -> bool:
    code = inspect.unwrap(type(dispatcher).token_dispatch).__code__
    return "linear_fc1_forward_and_act" in code.co_names


def _gathered(mine: Tensor, group: Any, **sizes: list[int]) -> Tensor:
    gather = megatron("transformer.moe.token_dispatcher").gather_from_sequence_parallel_region
    return gather(mine, group=group, **sizes)  # type: ignore[no-any-return]


def _all_to_all(dispatcher: Any, rows: Tensor, received: list[int], sent: list[int]) -> Tensor:
    # Newer releases ask for NCCL's own stream while shared experts overlap with it.
    options = {"use_nccl_stream": True} if getattr(dispatcher, "use_nccl_stream", False) else {}
    all_to_all = megatron("transformer.moe.token_dispatcher").all_to_all
    return all_to_all(dispatcher.ep_group, rows, received, sent, **options)  # type: ignore[no-any-return]
