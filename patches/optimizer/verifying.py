"""The `verify` setting: stock's norm, and its clipping and Adam on a sample of each parameter."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ..._engine import Record
from ...kernels.optimizer.remainders import joined
from .._megatron import verify
from .._megatron.difference import difference, sum_difference, tolerance
from . import adams
from .member import Member
from .plan import grads_for_norm
from .update import Held

_SAMPLE = 4096  # elements of each parameter at least, evenly spread, that end with its last


@contextlib.contextmanager
def compared(members: Sequence[Member], norm: float, clip: Any, record: Record) -> Iterator[None]:
    """The block takes our step. It makes no collective, as another rank's step may be stock's."""
    for member in members:
        member.set_grads()
        squares = sum(
            each.norm(dtype=torch.float32).double().square()
            for each in grads_for_norm(member.optimizer)
        )
        ours, stocks = (torch.tensor(float(each)).sqrt() for each in (member.squares, squares))
        verify.judge(record, "norms", difference(ours, stocks, 0.0), tolerance(torch.float32))
    fused = [member for member in members if member.plan.shards and not member.reason]
    before = [list(map(_sample_of_master, member.update.rows)) for member in fused]
    expected = [_stocks_update(member, norm, clip) for member in fused]
    yield
    for member, olds, news in zip(fused, before, expected, strict=True):
        rows = zip(member.plan.groups, member.update.rows, olds, news, strict=True)
        for group, row, old, new in rows:
            _compare(member.adam.param_groups[group], row, old, new, record)


def _sample(tensor: Tensor) -> Tensor:
    flat, stride = tensor.detach().view(-1), max(tensor.numel() // _SAMPLE, 1)
    return flat[(len(flat) - 1) % stride :: stride].to("cuda", copy=True)


def _sample_of_weight(row: Any) -> Tensor:
    return _sample(row.weight.view(-1)[row.start :][: row.master.numel()])


def _sample_of_master(row: Held) -> Tensor:
    master = _sample(row.master)
    return master if master.is_floating_point() else joined(_sample_of_weight(row), master)


def _stocks_update(member: Member, norm: float, clip: Any) -> list[dict[str, Tensor]]:
    """For each shard, the sample's new master and moments, from an fp32 Adam of the same class."""
    samples = list(map(_sample_of_master, member.update.rows))
    for sample, parameter in zip(samples, member.plan.parameters, strict=True):
        sample.grad = _sample(member.grad_of(parameter)).float() / member.loss_scale
    if (limit := member.optimizer.config.clip_grad) > 0:
        clip(samples, limit, norm)
    results = []
    for sample, row, index in zip(samples, member.update.rows, member.plan.groups, strict=True):
        mode = {} if adams.is_torchs(row.adam) else {"adam_w_mode": row.adam.adam_w_mode}
        group = {**member.adam.param_groups[index], "params": [sample], "fused": False}
        adam = type(row.adam)([group], **mode)
        state = adam.state[sample] = {n: _sample(row.state[n]).float() for n in adams.MOMENTS}
        if not mode:
            state["step"] = adams.step_tensor(row.state["step"].item())
        adam.step()
        results.append({**state, "master": sample})
    return results


def _compare(group: Any, row: Held, old: Tensor, new: dict[str, Tensor], record: Record) -> None:
    if not old.numel():
        return
    # Transformer Engine rounds beta2 to fp32 before it takes it from 1.
    limit, ours = (
        tolerance(torch.float32) + 2**-25 / (1 - group["betas"][1]),
        _sample_of_master(row),
    )
    for name in adams.MOMENTS:
        moment = _sample(row.state[name])
        within = max(limit, tolerance(moment.dtype))
        verify.judge(record, "moments", sum_difference(moment, new[name]), within)
    # A step is small beside its parameter, whose own rounding then counts too.
    update = new["master"] - old
    floor = update.nan_to_num(0, 0, 0).abs().max() + 0.01 * old.abs()
    verify.judge(record, "updates", difference(ours - old, update, floor), limit)
    if row.weight is not None:
        rounded = _sample_of_weight(row)
        verify.judge(record, "weights", difference(rounded, ours, 0.0), tolerance(rounded.dtype))
