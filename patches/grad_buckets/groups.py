"""What we know about one of Megatron's bucket groups."""

import itertools
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist

# Orders events within this process.
clock = itertools.count(1)


@dataclass(eq=False)
class Step:
    """A group's progress in one training step."""

    ready_counts: dict[Any, int]  # Megatron's own, which its `reset` replaces
    last_ready_at: int = 0
    due: bool = False  # every gradient is there
    begun: bool = False
    in_flight: bool = False  # begun, and not finished since
    latecomer: torch.Tensor | None = None  # a parameter that got a gradient after it finished


@dataclass(eq=False)
class State:
    step: Step
    module: torch.nn.Module | None = None  # names the parameters
    order: list[Any] | None = None  # the groups that share its ranks, in the order they start
    squares: list[torch.Tensor] = field(default_factory=list)  # per bucket, until they are read
    measured_at: int = 0
    told_unused: bool = False
    caller_reads: bool = False  # its `finish_grad_sync` leaves the squares to whoever called it
    # Under `verify`: where our reduction will end, and stock's result.
    unverified: list[tuple[torch.Tensor, torch.Tensor]] = field(default_factory=list)


def state_of(group: Any) -> State:
    state, ready_counts = vars(group).get("_mega_adapt"), group.per_param_grad_ready_counts
    if state is None:
        state = group._mega_adapt = State(Step(ready_counts))
    elif state.step.ready_counts is not ready_counts:
        state.step = Step(ready_counts)
    return state


def groups_of(ddp: Any) -> list[Any]:
    return ddp.bucket_groups + ddp.expert_parallel_bucket_groups


def is_sharded(group: Any) -> bool:
    if hasattr(group, "num_optimizer_shards"):
        return group.num_optimizer_shards is not None
    return group.ddp_config.use_distributed_optimizer


def reduces_on_own_stream(group: Any) -> bool:
    config = group.ddp_config
    return config.overlap_grad_reduce and config.num_distributed_optimizer_instances > 1


def process_groups_of(group: Any) -> list[dist.ProcessGroup]:
    """Those of more than one rank that it reduces over, in turn."""
    if not is_sharded(group):
        stages = [group.data_parallel_group]
    else:
        stages = [group.intra_distributed_optimizer_instance_group]
        if group.ddp_config.num_distributed_optimizer_instances > 1:
            stages.append(group.inter_distributed_optimizer_instance_group)
    return [stage for stage in stages if dist.get_world_size(stage) > 1]


def name_of(parameter: torch.Tensor, group: Any) -> str:
    module = state_of(group).module
    for name, candidate in module.named_parameters() if module is not None else ():
        if candidate is parameter:
            return name
    return f"the parameter of shape {tuple(parameter.shape)}"
