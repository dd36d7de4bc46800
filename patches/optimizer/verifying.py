"""The `verify` setting: stock's norm, and its clipping and Adam on a sample of each parameter."""

import collections
import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ..._engine import Record
from .._megatron import verify
from .._megatron.difference import difference, sum_difference, tolerance
from .._megatron.overrides import overriding
from .member import Member
from .plan import Shard, grads_for_norm

_SAMPLE = 4096  # elements of each parameter at least, evenly spread, that end with its last
_MOMENTS = ("exp_avg", "exp_avg_sq")


@contextlib.contextmanager
def compared(members: Sequence[Member], norm: float, clip: Any, record: Record) -> Iterator[None]:
    """The block takes our step. It makes no collective, as another rank's step may be stock's."""
    for member in members:
        member.set_grads()
        squares = sum(each.norm().double().square() for each in grads_for_norm(member.optimizer))
        ours, stocks = (torch.tensor(float(each)).sqrt() for each in (member.squares, squares))
        verify.judge(record, "norms", difference(ours, stocks, 0.0), tolerance(torch.float32))
    fused = [member for member in members if member.plan.shards and not member.reason]
    before = [[_sample(shard.parameter) for shard in member.plan.shards] for member in fused]
    expected = [_stocks_update(member, norm, clip) for member in fused]
    yield
    for member, olds, news in zip(fused, before, expected, strict=True):
        for shard, old, new in zip(member.plan.shards, olds, news, strict=True):
            _compare(shard, member.adam, old, new, record)


def _sample(tensor: Tensor) -> Tensor:
    flat, stride = tensor.detach().view(-1), max(tensor.numel() // _SAMPLE, 1)
    return flat[(len(flat) - 1) % stride :: stride].clone()


def _stocks_update(member: Member, norm: float, clip: Any) -> list[dict[str, Tensor]]:
    """For each shard, the sample's new parameter and moments."""
    adam, samples = member.adam, {}
    states: dict[Tensor, dict[str, Tensor]] = collections.defaultdict(dict)
    for parameter in member.plan.parameters:
        samples[parameter] = sample = _sample(parameter)
        sample.grad = _sample(parameter.grad) / member.loss_scale  # type: ignore[arg-type]
        for name, value in adam.state[parameter].items():
            states[sample][name] = _sample(value) if name in _MOMENTS else value.clone()
    if (limit := member.optimizer.config.clip_grad) > 0:
        clip(list(samples.values()), limit, norm)
    groups = [{**g, "params": [samples[p] for p in g["params"]]} for g in adam.param_groups]
    with overriding(adam, param_groups=groups, state=states):
        adam.step()
    return [{**states[sample], "parameter": sample} for sample in samples.values()]


def _compare(shard: Shard, adam: Any, old: Tensor, new: dict[str, Tensor], record: Record) -> None:
    if not old.numel():
        return
    state, ours = adam.state[shard.parameter], _sample(shard.parameter)
    # Transformer Engine rounds beta2 to fp32 before it takes it from 1.
    beta2 = adam.param_groups[shard.group]["betas"][1]
    limit = tolerance(torch.float32) + 2**-25 / (1 - beta2)
    for name in _MOMENTS:
        verify.judge(record, "moments", sum_difference(_sample(state[name]), new[name]), limit)
    # A step is small beside its parameter, whose own rounding then counts too.
    update = new["parameter"] - old
    floor = update.nan_to_num(0, 0, 0).abs().max() + 0.01 * old.abs()
    verify.judge(record, "updates", difference(ours - old, update, floor), limit)
    if (weight := shard.weight()) is not None:
        rounded = _sample(weight.view(-1)[shard.start_in_bucket :][: shard.parameter.numel()])
        verify.judge(record, "weights", difference(rounded, ours, 0.0), tolerance(weight.dtype))
