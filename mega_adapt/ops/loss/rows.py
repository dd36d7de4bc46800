"""The loss of rows of logits, outside autograd. The head asks the loss through this file alone."""

import torch
import torch.distributed as dist
from torch import Tensor

from ...kernels.loss import options as layout
from ...kernels.loss.options import Options, Results, is_ignored
from .._collectives import Group, all_gather
from .._device import kernels_for
from .._library import step
from . import exchanges


def statistics(
    logits: Tensor, target: Tensor, temperature: Tensor | None, options: Options
) -> Tensor:
    """A few numbers for each row of this rank's shard, from which `combine` makes the loss."""
    return kernels_for("loss", logits).shard_statistics(logits, target, temperature, None, options)


def blank_statistics(target: Tensor, width: int) -> Tensor:
    """Valid ones, for rows that are skipped."""
    blank = target.new_zeros((len(target), layout.STATISTICS), dtype=torch.float32)
    blank[:, layout.TOTAL].fill_(1)
    blank[:, layout.WIDTH].fill_(width)
    return blank


def combine(mine: Tensor, target: Tensor, options: Options, group: Group) -> Results:
    return _combined(_gathered(mine, group), target, options)


def wanted_by_any_rank(target: Tensor, width: int, options: Options, group: Group) -> Tensor:
    """The rows that some rank does not ignore. To a rank in `combine`, this is its collective."""
    wanted = ~is_ignored(target, options)
    if group is None:
        return wanted
    mine = blank_statistics(target, width)
    mine[:, layout.PICKED] = wanted
    everyones = _gathered(mine, group)
    _combined(everyones, target, options)  # refuses uneven shards
    return everyones[..., layout.PICKED].ne(0).any(0)


def has_every_rank_left(target: Tensor, group: Group) -> bool:
    """For a rank that takes no part. Ranks in `combine` find its shard uneven, and raise."""
    everyones = _gathered(blank_statistics(target.reshape(-1), width=0), group)
    if target.is_cuda and torch.cuda.is_current_stream_capturing():
        return True  # an eager call has come first
    return not everyones[..., layout.WIDTH].any()


def empty_results(target: Tensor, options: Options) -> Results:
    loss = target.new_empty(target.shape, dtype=torch.float32)
    entropy = torch.empty_like(loss) if options.entropy else None
    return loss, loss.new_empty((*loss.shape, layout.NORMALIZER)), entropy


@step(
    "loss",
    fake=lambda logits, target, _, options, group, with_copy, exchange: (
        *empty_results(target, options),
        logits.new_empty(logits.shape) if with_copy else None,
    ),
)
def loss(
    logits: Tensor,
    target: Tensor,
    temperature: Tensor | None,
    options: Options,
    group: Group,
    with_copy: bool,
    exchange: str,
) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None]:
    """The loss, its normalizer, the entropy, and a copy of the logits made from the same read."""
    kernels, target = kernels_for("loss", logits), target.contiguous()
    copy = logits.new_empty(logits.shape) if with_copy else None
    if group is not None:
        mine = kernels.shard_statistics(logits, target, temperature, copy, options)
        if exchange == exchanges.GATHER:
            return *combine(mine, target, options, group), copy
        whole = exchanges.reduced(mine, target, logits.size(-1), options, group, exchange)
        return *combine(whole, target, options, None), copy
    if target.is_cpu:
        _refuse(layout.faults(target, temperature, options), target, options)
    results: Results = kernels.whole_loss(logits, target, temperature, copy, options)
    return *results, copy


@step("loss_gradient", fake=lambda logits, *_: logits.new_empty(logits.shape))
def gradient(
    logits: Tensor,
    target: Tensor,
    temperature: Tensor | None,
    normalizer: Tensor,
    upstream: Tensor,
    entropy_upstream: Tensor | None,
    options: Options,
    overwrite: bool,  # never under the compiler, which owns what was saved
) -> Tensor:
    second = None if entropy_upstream is None else entropy_upstream.contiguous()
    per_token = target.contiguous(), temperature, normalizer.contiguous(), upstream.contiguous()
    return kernels_for("loss", logits).gradient(logits, (*per_token, second), options, overwrite)


def loss_and_gradient(
    logits: Tensor, target: Tensor, upstream: Tensor, options: Options, group: Group
) -> Tensor:
    """The loss of contiguous [tokens, vocabulary] logits, which their gradient then replaces."""
    if group is not None:
        losses, normalizer, *_ = loss(logits, target, None, options, group, False, exchanges.GATHER)
        gradient(logits, target, None, normalizer, upstream, None, options, True)
        return losses
    if target.is_cpu:
        _refuse(layout.faults(target, None, options), target, options)
    return kernels_for("loss", logits).loss_and_gradient(logits, target, upstream, options)


def _gathered(mine: Tensor, group: Group) -> Tensor:
    """Every shard's statistics. Gathering, unlike reducing, lets all ranks add in one order."""
    if group is None:
        return mine[None]
    everyones = mine.new_empty((dist.get_world_size(group), *mine.shape))
    # Each rank comes once for each call, whatever it holds: bad values are raised after this.
    all_gather(everyones, mine[None], group)
    return everyones


def _combined(everyones: Tensor, target: Tensor, options: Options) -> Results:
    if target.is_cpu:
        widths = everyones[..., layout.WIDTH]
        if (widths != widths[0]).any():
            raise ValueError(layout.UNEVEN_SHARDS)
        _refuse(everyones[..., layout.FAULT], target, options)
    return kernels_for("loss", target).combined_loss(everyones, target, options)


def _refuse(faults: Tensor, target: Tensor, options: Options) -> None:
    """For the CPU. On CUDA the kernels assert, since reading a verdict would stall the host."""
    if (faults == 2).any():
        raise ValueError(layout.BAD_TEMPERATURE)
    if faults.any():
        bad = target[layout.faults(target, None, options) == 1]
        found = f"Found {bad[0].item()}" if bad.numel() else "Found on another rank of the group"
        raise IndexError(
            f"{layout.LABEL_OUT_OF_RANGE} {found}, with a vocabulary of {options.vocab_size}."
        )
