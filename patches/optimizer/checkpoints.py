"""Saves and loads Adam's state so that it resumes with Transformer Engine or without.

The moments are stored alike on both stacks. What differs is where the step count is kept.
"""

import contextlib
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..._engine import Record
from .._megatron.overrides import overriding
from .._megatron.taking_part import is_expected
from . import adams, resuming

StateDict = dict[str, Any]


def save_distributed(original: Callable[..., Any], record: Record) -> Callable[..., Any]:
    def state_dict(self: Any) -> StateDict:
        if not adams.is_torchs(self.optimizer):
            return original(self)
        with _without_stocks_counting(original):
            saved = original(self)
        step = adams.common_step(self.optimizer)
        for group in saved["optimizer"]["param_groups"]:
            group.update(step=step, bias_correction=True)  # as Transformer Engine has them
        return saved

    return state_dict


def load_distributed(original: Callable[..., Any], record: Record) -> Callable[..., Any]:
    def load_state_dict(self: Any, state_dict: StateDict) -> None:
        if "param_state_sharding_type" not in state_dict:  # which a rank without shards has too
            return load_translated(self, state_dict)
        with resuming.checking_the_order(self):
            return load_translated(self, state_dict)

    def load_translated(self: Any, state_dict: StateDict) -> None:
        adam = self.optimizer
        if self.ddp_config.use_megatron_fsdp or not _begins_a_load(self, record):
            return original(self, state_dict)
        load = adam.load_state_dict

        def load_into_adam(saved: StateDict) -> None:
            # These moments are the live ones, or else uninitialised. The checkpoint's come later.
            states = {index: _without_step(state) for index, state in saved["state"].items()}
            if not adam.state and not self.config.use_precision_aware_optimizer:
                for state in states.values():
                    for moment in state.values():
                        moment.zero_()
            load(_translated(adam, {**saved, "state": states}))

        with _without_stocks_counting(original), overriding(adam, load_state_dict=load_into_adam):
            return original(self, state_dict)

    return load_state_dict


def load_plain(original: Callable[..., Any], record: Record) -> Callable[..., Any]:
    def load_state_dict(self: Any, state_dict: StateDict) -> None:
        adam = self.optimizer
        if not _begins_a_load(self, record):
            return original(self, state_dict)
        load = adam.load_state_dict
        with overriding(adam, load_state_dict=lambda saved: load(_translated(adam, saved))):
            return original(self, state_dict)

    return load_state_dict


def get_shards(original: Callable[..., Any], record: Record) -> Callable[..., Any]:
    """The count is no shard of a parameter. It travels in the groups."""

    def get(self: Any, model_param: Tensor) -> adams.State:
        tensors = original(self, model_param)
        # An fp32 shard is the model's own memory, where the checkpoint's weights go too.
        if model_param.dtype == torch.float32 and resuming.awaits_shards(self):
            tensors = {**tensors, "param": tensors["param"].detach().clone()}
        return _without_step(tensors) if adams.is_torchs(self.optimizer) else tensors

    return get


def set_shards(original: Callable[..., Any], record: Record) -> Callable[..., Any]:
    """Before 0.21, stock copies every entry of the live state from `tensors`, the count too."""

    @torch.no_grad()  # in 0.16, an fp32 shard is a view that requires a gradient
    def set_(self: Any, model_param: Tensor, tensors: adams.State) -> None:
        tensors = resuming.sampled(self, model_param, tensors)
        if record.takes() and adams.is_torchs(adam := self.optimizer):
            group, place = self.model_param_group_index_map[model_param]
            state = adam.state[adam.param_groups[group]["params"][place]]
            tensors = {**tensors, "step": state.get("step")}
        return original(self, model_param, tensors)

    return set_


def _begins_a_load(optimizer: Any, record: Record) -> bool:
    """Whether we translate the state. A rank that alone has stepped aside still joins the check."""
    if is_expected(record) and optimizer.optimizer is not None:
        resuming.begin(optimizer)
    return record.takes() and resuming.is_served(optimizer.optimizer)


def _without_stocks_counting(method: Callable[..., Any]) -> contextlib.AbstractContextManager[None]:
    """It fails on a rank without state, and gives all parameters one tensor to count in."""
    return overriding(inspect.unwrap(method).__globals__, HAVE_APEX_OR_TE=True)


def _without_step(entries: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in entries.items() if name != "step"}


def _translated(adam: Any, saved: StateDict) -> StateDict:
    """The state dict of either Adam, as this one keeps it."""
    states, counts = dict(saved["state"]), [_count(g, saved) for g in saved["param_groups"]]
    # A group that was empty on the rank that saved it may have no count.
    known = [count for count in counts if count is not None]
    groups = []
    for live, group, count in zip(adam.param_groups, saved["param_groups"], counts, strict=True):
        count = max(known, default=0) if count is None else count
        held = [index for index in group["params"] if states.get(index)]
        groups.append(_without_step({**live, **group}))
        if not adams.is_torchs(adam):
            states.update({index: _without_step(states[index]) for index in held})
            if known:  # Megatron would refuse a 0 here beside another optimizer's count
                groups[-1]["step"] = count if adam.capturable else int(count)
        elif not group["params"]:
            groups[-1]["step"] = int(count)
        else:
            for index in held:
                step = adams.step_tensor(states[index].get("step", count))
                states[index] = {**states[index], "step": step}
    return {**saved, "state": states, "param_groups": groups}


def _count(group: dict[str, Any], saved: StateDict) -> Any:
    states = (saved["state"].get(index, {}) for index in group["params"])
    return max((state["step"] for state in states if "step" in state), default=group.get("step"))
