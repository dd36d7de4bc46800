"""The process groups of a report, and names for groups that other ranks understand."""

from typing import Any, NamedTuple

import torch.distributed as dist

# Its size, its name, and its first rank, as groups that were split off together share a name.
GroupId = tuple[int, str, int]


class Groups(NamedTuple):
    pp: dist.ProcessGroup
    dp: dist.ProcessGroup
    reaching_all: list[dist.ProcessGroup]  # news passed through these in turn reaches every rank


def of_report(collection: Any) -> Groups:
    from megatron.core import parallel_state

    if collection is None:
        pp, dp = parallel_state.get_pipeline_model_parallel_group(), None
        stage = parallel_state.get_tensor_and_data_parallel_group(with_context_parallel=True)
    else:
        pp, stage = collection.pp, getattr(collection, "tp_dp_cp", None)
        dp = getattr(collection, "dp_cp_gtp_remat", None) or getattr(collection, "dp", None)
    dp = dp or parallel_state.get_data_parallel_group()
    stage = stage or dp
    # A model may take up only part of the job, and the other ranks then do not report.
    fills_job = pp.size() * stage.size() == dist.get_world_size()
    hops: list[Any] = [dist.group.WORLD] if fills_job else [stage, pp]
    return Groups(pp, dp, [group for group in hops if group.size() > 1])


def identify(group: dist.ProcessGroup | None) -> GroupId | None:
    """None for a group that changes nothing, or that was destroyed since an entry was used."""
    if not isinstance(group, dist.ProcessGroup):  # torch has an integer for those of other ranks
        return None
    try:
        ranks = dist.get_process_group_ranks(group)
    except (KeyError, ValueError):
        return None
    if len(ranks) < 2:
        return None
    known = dist.distributed_c10d._world.pg_group_ranks
    if group not in known:  # a framework's wrapper; the first group that is like it will do
        alike = (each for each in known if list(known[each]) == ranks)
        group = next(each for each in alike if dist.get_backend(each) == dist.get_backend(group))
    return len(ranks), group.group_name, ranks[0]


def of_this_rank() -> dict[GroupId, dist.ProcessGroup]:
    """A rank must join in the sum of a loss that only its peers recorded."""
    mine = dist.distributed_c10d._world.pg_group_ranks
    return {identity: group for group in mine if (identity := identify(group))}
