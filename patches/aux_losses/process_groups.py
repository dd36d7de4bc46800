"""The process groups of a report, and names for groups that other ranks understand."""

from typing import Any, NamedTuple

import torch.distributed as dist

from ...kernels.internals import process_groups_of_this_rank

# Its size, its name, and its first rank, as groups that were split off together share a name.
GroupId = tuple[int, str, int]
# A destroyed group, or a framework's wrapper whose ranks torch.distributed cannot tell.
UNKNOWN: GroupId = (0, "", 0)
CANNOT_TELL = "torch.distributed cannot tell the ranks of a process group"


class Grid(NamedTuple):
    pp: GroupId | None
    dp: GroupId | None
    stage: int
    reaching_all: list[dist.ProcessGroup]  # news passed through these in turn reaches every rank
    mine: dict[GroupId, dist.ProcessGroup]  # a rank joins in sums that only its peers recorded


def of_report(collection: Any) -> Grid | None:
    """None if a group is unknown, as it then is on every rank."""
    from megatron.core import parallel_state

    if collection is None:
        pp, dp = parallel_state.get_pipeline_model_parallel_group(), None
        stage = parallel_state.get_tensor_and_data_parallel_group(with_context_parallel=True)
    else:
        pp, stage = collection.pp, getattr(collection, "tp_dp_cp", None)
        dp = getattr(collection, "dp_cp_gtp_remat", None) or getattr(collection, "dp", None)
    dp = dp or parallel_state.get_data_parallel_group()
    stage = stage or dp
    hops = [identify(stage), identify(pp)]
    if UNKNOWN in hops or (over_dp := identify(dp)) == UNKNOWN:
        return None
    mine = {name: group for group in process_groups_of_this_rank() if (name := identify(group))}
    reaching_all: list[Any] = [mine[hop] for hop in hops if hop]
    # A model may take up only part of the job, and the other ranks then do not report.
    if dist.get_world_size(pp) * dist.get_world_size(stage) == dist.get_world_size() > 1:
        reaching_all = [dist.group.WORLD]
    return Grid(hops[1], over_dp, dist.get_rank(pp), reaching_all, mine)


def identify(group: Any) -> GroupId | None:
    """None for a group that changes nothing."""
    if group is None or isinstance(group, int):  # torch has an integer for those of other ranks
        return None
    try:
        ranks = dist.get_process_group_ranks(group)
    except (KeyError, ValueError):
        return UNKNOWN
    if len(ranks) < 2:
        return None
    known = process_groups_of_this_rank()
    if group not in known:  # a framework's wrapper; the first group that is like it will do
        alike = (each for each in known if dist.get_process_group_ranks(each) == ranks)
        group = next(each for each in alike if dist.get_backend(each) == dist.get_backend(group))
    return len(ranks), group.group_name, ranks[0]
