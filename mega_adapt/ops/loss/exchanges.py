"""How the shards share their rows' statistics, by the collectives of Megatron's own losses.

A rank may then run Megatron's loss, because it alone has patched it, beside ranks that run ours.
"""

import torch
import torch.distributed as dist
from torch import Tensor

from ...kernels.loss import options as layout
from ...kernels.loss.options import Options

GATHER = "gather"  # ours: one all-gather
PLAIN = "plain"  # the maximum, the label's logit and the sum, in an all-reduce each
FUSED = "fused"  # the last two in one


def reduced(
    mine: Tensor, target: Tensor, width: int, options: Options, group: dist.ProcessGroup, how: str
) -> Tensor:
    """The statistics of the whole rows. It overwrites `mine`."""
    if options.smoothing is not None:
        share = mine[..., layout.PEAK].double() * (width / options.vocab_size)
        mean = sum_of_means(share - mine[..., layout.GAP], group)
    peak = mine[..., layout.PEAK].clone(memory_format=torch.contiguous_format)
    dist.all_reduce(peak, dist.ReduceOp.MAX, group)
    is_here = target.div(width, rounding_mode="floor") == dist.get_rank(group)
    picked = (mine[..., layout.PICKED] - peak).where(is_here, 0)
    total = (mine[..., layout.PEAK] - peak).exp_().mul_(mine[..., layout.TOTAL])
    sums = torch.stack([picked, total])
    for part in (sums,) if how == FUSED else sums:
        dist.all_reduce(part, group=group)
    if width == options.vocab_size:  # each rank has the gathered logits, and needs no other's
        return mine
    mine[..., layout.PEAK], mine[..., layout.TOTAL] = peak, sums[1]
    mine[..., layout.PICKED] = sums[0] + peak
    if options.smoothing is not None:
        mine[..., layout.GAP] = peak - mean
        mine[..., layout.WIDTH].fill_(options.vocab_size)
    return mine


def sum_of_means(mine: Tensor, group: dist.ProcessGroup) -> Tensor:
    """Each row's mean logit, from each shard's part of it. Megatron's smoothing lacks this step."""
    mean = mine.double().contiguous()
    dist.all_reduce(mean, group=group)
    return mean
