"""When NCCL's average gives the very bits of Megatron's scale and sum, and can replace them.

NCCL multiplies by 1 / ranks in the gradients' type before it adds, which is exact for a power of
two. Gloo divides afterwards, and torch's pre-multiplied sum returns zeros for bf16.

NCCL's NVLS, SHARP and PAT algorithms do plain sums only. An average would move the collective to
another algorithm, which adds in another order and may be slower. PAT serves reduce-scatter.
"""

import os
from typing import Any

import torch
import torch.distributed as dist

from .._megatron.global_args import global_args
from .groups import is_sharded


def nccl_can_scale(group: Any) -> bool:
    if is_sharded(group) or group.ddp_config.average_in_collective:
        return False
    ranks = dist.get_world_size(group.data_parallel_group)
    return (
        ranks > 1
        and ranks.bit_count() == 1
        and all(bucket.gradient_scaling_factor * ranks == 1 for bucket in group.buckets)
        and all(_is_nccl(group.data_parallel_group, bucket.grad_data) for bucket in group.buckets)
        and not _switch_may_sum(group.ddp_config, ranks)
    )


def _is_nccl(process_group: dist.ProcessGroup, gradient: torch.Tensor) -> bool:
    return gradient.is_cuda and "nccl" in dist.get_backend(process_group)


def _switch_may_sum(config: Any, ranks: int) -> bool:
    args = global_args()
    sharp = getattr(args, "use_sharp", False) or os.environ.get("NCCL_COLLNET_ENABLE", "0") != "0"
    nvls = ranks > 2 and os.environ.get("NCCL_NVLS_ENABLE") != "0"
    return sharp or nvls or config.nccl_ub or "NCCL_ALGO" in os.environ
