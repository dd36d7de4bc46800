"""The collectives that reduce a bucket group. They are stock's, less those of a single rank.

So one rank may leave a group to stock while the others do not.
"""

import functools
import inspect
import numbers
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ...ops import buckets as _buckets
from ...ops._collectives import REDUCE_SCATTER
from .._megatron import bypass

_ACROSS = "inter_distributed_optimizer_instance_group"  # only with several optimizer instances
# We do the work of Megatron's `start_grad_sync`. One that uses any other name has a step we lack.
_KNOWN_NAMES = """
    AVG ReduceOp SUM _coalescing_manager _cudagraph_wgrad_ready_event add all_reduce
    average_in_collective buckets cached_grad_buffer_shard_list check_for_large_grads
    check_for_nan_in_grad check_grads communication_stream copy_ cuda current_stream
    data_parallel_group ddp_config default_stream dist_reduce_scatter_func distributed enumerate
    finish_grad_sync get_rank getattr grad_data grad_reduce_handle gradient_scaling_factor id info
    inter_distributed_optimizer_instance_group intra_distributed_optimizer_instance_group
    intra_distributed_optimizer_instance_rank intra_distributed_optimizer_instance_size
    is_first_batch len logger main_grad main_grad_copy_in_grad_buffer no_grad nullcontext
    num_distributed_optimizer_instances num_optimizer_shards overlap_grad_reduce params_list
    params_with_extra_main_grads previous_grad_reduce_bucket_group
    reduce_scatter_with_fp32_accumulation set shard_buffer stream torch use_distributed_optimizer
    wait_event wait_stream"""

_CALLED = "_coalescing_manager", "dist_reduce_scatter_func", "finish_grad_sync"  # by us too


def why_stock(group: Any, stock_start: Callable[..., None]) -> str | None:
    if unknown := _unknown_names(stock_start):
        return f"this Megatron's start_grad_sync uses {unknown}, which we do not know"
    if getattr(group, _ACROSS, ...) is None:
        return "the group across optimizer instances is not set"
    if reason := bypass.why_not_body(stock_start, group, but=_CALLED):
        return reason
    if not all(isinstance(b.gradient_scaling_factor, numbers.Real) for b in group.buckets):
        return "the scaling factor is not a plain number"
    return _buckets.unsupported(*(bucket.grad_data for bucket in group.buckets))


@functools.cache
def _unknown_names(function: Callable[..., None]) -> str:
    code = inspect.unwrap(function).__code__
    texts = (text for text in code.co_consts if isinstance(text, str) and text.isidentifier())
    return ", ".join(sorted({*code.co_names, *texts}.difference(_KNOWN_NAMES.split())))


def collect_gradients(group: Any) -> None:
    """Waits for those that a CUDA graph adds, and copies in those kept in fp32 beside a bucket."""
    events = {getattr(param, "_cudagraph_wgrad_ready_event", None) for param in group.params}
    for event in filter(None, events):
        torch.cuda.current_stream().wait_event(event)
    for bucket in group.buckets:
        for param in getattr(bucket, "params_with_extra_main_grads", ()):
            if getattr(param, "main_grad_copy_in_grad_buffer", None) is not None:
                param.main_grad_copy_in_grad_buffer.copy_(param.main_grad)


def send(group: Any, stock: Callable[..., None], whole: bool | None) -> list[Any]:
    """Returns what to wait for. All ranks arrive, as each starts every group, and in one order."""
    megatron, config = inspect.unwrap(stock).__globals__, group.ddp_config
    op = dist.ReduceOp.AVG if config.average_in_collective else dist.ReduceOp.SUM
    works, async_op = [], is_asynchronous(config)
    for ranks in process_groups_of(group):
        options: dict[str, Any] = {"op": op, "group": ranks, "async_op": async_op}
        with megatron["_coalescing_manager"](ranks, async_ops=async_op) as coalesced:
            if ranks is getattr(group, _ACROSS, None):
                alone = [dist.all_reduce(shard_of(group, b), **options) for b in group.buckets]
            elif whole or not is_sharded(group):
                alone = [dist.all_reduce(b.grad_data, **options) for b in group.buckets]
            else:
                scatter = reduce_scatter_for(config, megatron)
                alone = [scatter(shard_of(group, b), b.grad_data, **options) for b in group.buckets]
        # torch coalesces neither fp32 accumulation nor the calls on a framework's proxy.
        works += [work for work in coalesced.works or alone if async_op and work is not None]
    return works


def reduce_scatter_for(config: Any, megatron: dict[str, Any]) -> Callable[..., Any]:
    """Megatron never resets its global choice, so one model's would lose another's gradients."""
    in_fp32 = megatron["reduce_scatter_with_fp32_accumulation"]
    if config.reduce_scatter_with_fp32_accumulation:
        return in_fp32
    chosen = megatron["dist_reduce_scatter_func"]
    return getattr(dist, REDUCE_SCATTER) if chosen is in_fp32 else chosen


def is_asynchronous(config: Any) -> bool:
    return config.overlap_grad_reduce and config.num_distributed_optimizer_instances == 1


def is_sharded(group: Any) -> bool:
    if hasattr(group, "num_optimizer_shards"):
        return group.num_optimizer_shards is not None
    return group.ddp_config.use_distributed_optimizer


def shard_of(group: Any, bucket: Any) -> Tensor:
    shards = bucket.grad_data.view(group.intra_distributed_optimizer_instance_size, -1)
    return shards[group.intra_distributed_optimizer_instance_rank]


def process_groups_of(group: Any) -> list[dist.ProcessGroup]:
    """Those of more than one rank that it is reduced over, in turn."""
    if not is_sharded(group):
        stages = [group.data_parallel_group]
    else:
        stages = [group.intra_distributed_optimizer_instance_group, getattr(group, _ACROSS, None)]
    return [ranks for ranks in stages if ranks is not None and dist.get_world_size(ranks) > 1]


def is_reduced_once(group: Any) -> bool:
    """Else every finish reduces it: without overlap, and before 0.18 in the first batch too."""
    settled = not group.is_first_batch or vars(group).get("grad_reduce_finished")
    return bool(group.ddp_config.overlap_grad_reduce and settled)


def is_repeatable(group: Any) -> bool:
    """Whether a second reduction keeps the result of the first, as a mean over all ranks does."""
    stages = process_groups_of(group)
    terms = dist.get_world_size(stages[0]) if stages else 1
    terms = 1 if group.ddp_config.average_in_collective else terms
    is_mean = all(bucket.gradient_scaling_factor == 1 / terms for bucket in group.buckets)
    return is_mean and not (stages and is_sharded(group))
