"""Before the first update after a load, stops every rank if the loaded state cannot be right.

Most of the distributed optimizer's formats hold its state in the order of the model's parameters,
and name none of them. So we go by the parameters' values, which the model's own state also holds.
"""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from ...ops.optimizer.passes import PLAIN
from .._megatron.overrides import overriding
from . import adams, masters
from .offloaded import is_hybrid

_LOADED = "_mega_adapt_loaded"  # on the optimizer, until its next step: a list of `_Sample`
_HELD_BACK = "_mega_adapt_held_back"  # during a load: the model's fp32 shards, and their new values
_SAMPLE_SIZE = 1024
_UNDERFLOW = 1e-3  # fp16 rounds tiny weights to zero
_OTHER_ORDER = (
    "The optimizer's loaded parameters are not the model's weights. If the checkpoint is from "
    "another layer spec, its parameters lie in another order: keep --transformer-impl as it was, "
    "pass --no-load-optim, or save it with distrib_optim_sharding_type='fully_reshardable' "
    "(--dist-ckpt-optim-fully-reshardable). Otherwise load the model's weights from the same "
    "checkpoint, and call reload_model_params() after you change them."
)
_NO_MOMENTS = (
    "The distributed optimizer was given the state of step {step} without Adam's moments, which "
    "its state_dict() leaves out. Call load_parameter_state() too, or save and load its "
    "sharded_state_dict()."
)
_NO_COUNT = (
    "The optimizer was given Adam's moments without a step count, so its bias correction would be "
    "wrong. Set 'step' in each of the saved param_groups to the number of updates so far, or do "
    "not load the optimizer's state (--no-load-optim)."
)


class _Sample(NamedTuple):
    """Some elements of this rank's shard of one parameter."""

    parameter: Tensor  # the model's
    where: slice
    loaded: Tensor
    before: Tensor | None  # the model's weights, which an fp32 load overwrites
    is_trained_matrix: bool  # so its values are the checkpoint's only if the model was loaded


class _Findings(NamedTuple):
    """Numbers whose maximum over the ranks is what they found together."""

    step: int
    lacks_count: bool
    lacks_moments: bool
    would_replace_weights: bool
    matched_before: bool
    differed_before: bool
    matches_now: bool
    differs_now: bool

    def is_in_another_order(self) -> bool:
        """Some weights are the checkpoint's and others are not, whichever was loaded first."""
        return self.differed_before and (
            self.matched_before or (self.matches_now and self.differs_now)
        )


def is_served(adam: Any) -> bool:
    if is_hybrid(adam):
        return all(map(is_served, adam.sub_optimizers))
    return adams.is_torchs(adam) or adams.is_transformer_engines(adam)


def begin(optimizer: Any) -> None:
    setattr(optimizer, _LOADED, [])


def awaits_shards(optimizer: Any) -> bool:
    return vars(optimizer).get(_LOADED) == []


@contextlib.contextmanager
def checking_the_order(optimizer: Any) -> Iterator[None]:
    """Around a load that brings the shards, which would overwrite the model's fp32 weights."""
    held_back: list[tuple[Tensor, Tensor]] = []
    with overriding(optimizer, **{_HELD_BACK: held_back}):
        yield
    if _LOADED in vars(optimizer):
        found = _on_any_rank(_findings(optimizer), optimizer)
        if found.matched_before and found.differed_before:
            raise RuntimeError(_OTHER_ORDER)
    for weights, values in held_back:
        weights.copy_(values)


def sampled(optimizer: Any, parameter: Tensor, state: adams.State) -> adams.State:
    """Notes a shard's loaded state, and returns what to set."""
    if (samples := vars(optimizer).get(_LOADED)) is None:
        return state
    held, loaded = optimizer._get_model_param_range_map(parameter)["param"], state["param"]
    stride = held.size // _SAMPLE_SIZE | 1  # odd, so that it meets every column
    where = slice(held.start, held.end, stride)
    is_trained = isinstance(moment := state.get("exp_avg"), Tensor) and bool(moment[::stride].any())
    # With `store_param_remainders`, it holds only the bits that the model's weights lack.
    before = _weights(parameter, where) if loaded.is_floating_point() else None
    loaded = loaded.detach().flatten()[::stride].to("cpu", copy=True)
    samples.append(_Sample(parameter, where, loaded, before, is_trained and parameter.dim() > 1))
    is_fp32 = parameter.dtype == torch.float32
    can_wait = _HELD_BACK in vars(optimizer) and is_served(optimizer.optimizer)
    if is_fp32 and can_wait and before is not None and _is_far(loaded, before):
        weights = parameter.detach().view(-1)[held.start : held.end]
        getattr(optimizer, _HELD_BACK).append((weights, state["param"]))
        return {**state, "param": weights}
    return state


def check(*optimizers: Any) -> None:
    if not (loaded := [each for each in optimizers if _LOADED in vars(each)]):
        return
    found = [_on_any_rank(_findings(each), each) for each in loaded]
    step = max(each.step for each in found)
    if any(each.would_replace_weights or each.is_in_another_order() for each in found):
        raise RuntimeError(_OTHER_ORDER)
    if any(each.lacks_moments for each in found):
        raise RuntimeError(_NO_MOMENTS.format(step=step))
    if not step and any(each.lacks_count for each in found):
        raise RuntimeError(_NO_COUNT)
    for optimizer, findings in zip(loaded, found, strict=True):
        # An older Transformer Engine saves no count from a rank that holds no experts.
        if findings.lacks_count:
            _set_step(optimizer.optimizer, step)
        delattr(optimizer, _LOADED)


def _on_any_rank(mine: _Findings, optimizer: Any) -> _Findings:
    """Every rank arrives: all of them load the optimizer, and then all of them step."""
    numbers = torch.tensor(mine, dtype=torch.int64, device="cuda")
    dist.all_reduce(numbers, dist.ReduceOp.MAX, optimizer.get_grad_stats_parallel_group())
    return _Findings(*numbers.tolist())


def _findings(optimizer: Any) -> _Findings:
    adam, samples = optimizer.optimizer, getattr(optimizer, _LOADED)
    step, lacks_count, lacks_moments = 0, False, False
    if is_served(adam):
        moments = [state["exp_avg_sq"] for state in adam.state.values() if "exp_avg_sq" in state]
        step, has_moments = adams.common_step(adam), any(moment.any() for moment in moments)
        lacks_count = has_moments and not step
        awaited = hasattr(optimizer, "model_param_gbuf_map") and not samples
        lacks_moments = bool(awaited and step and moments and not has_moments)
    before = [(each, each.before) for each in samples if each.before is not None]
    read = ((each, _weights(each.parameter, each.where)) for each, _ in before)
    now = [(each, weights) for each, weights in read if weights is not None]
    replaces = any(_would_replace(optimizer, each, weights) for each, weights in now)
    return _Findings(step, lacks_count, lacks_moments, replaces, *_compare(before), *_compare(now))


def _weights(parameter: Tensor, where: slice) -> Tensor | None:
    """None if they are quantized or offloaded."""
    if type(parameter.data) not in PLAIN or not parameter.untyped_storage().nbytes():
        return None
    return parameter.detach().flatten()[where].to("cpu", copy=True)


def _compare(pairs: list[tuple[_Sample, Any]]) -> tuple[bool, bool]:
    """Whether the model has the loaded values of any trained matrix, and lacks any parameter's."""
    return (
        any(it.is_trained_matrix and its.equal(it.loaded.to(its.dtype)) for it, its in pairs),
        any(_is_far(it.loaded, its) for it, its in pairs),
    )


def _would_replace(optimizer: Any, sample: _Sample, weights: Tensor) -> bool:
    """Whether 16-bit weights differ from their fp32 copy, which the update starts from."""
    main = masters.in_fp32(optimizer, sample.parameter)
    return main is not None and _is_far(main.detach()[:: sample.where.step].cpu(), weights)


def _is_far(values: Tensor, weights: Tensor) -> bool:
    size, distance = values.float().norm(), (values.float() - weights.float()).norm()
    return not (size.isfinite() and distance <= 0.1 * size + _UNDERFLOW)


def _set_step(adam: Any, step: int) -> None:
    for group in adam.param_groups:
        if not (adams.is_torchs(adam) and group["params"]):
            group["step"] = step
    for state in adam.state.values():
        if "step" in state:
            state["step"] = adams.step_tensor(step)
