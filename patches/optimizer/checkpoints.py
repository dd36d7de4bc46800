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
from . import adams, masters, resuming
from .offloaded import begin, is_hybrid

StateDict = dict[str, Any]
# The offloaded optimizer's settings, which torch copies into each group. Two of them are classes.
_OF_THE_HYBRID = (
    *("offload_fraction", "cpu_optimizer_cls", "gpu_optimizer_cls", "param_update_in_fp32"),
    *("pin_cpu_grads", "pin_cpu_params", "overlap_cpu_optimizer_d2h_h2d"),
)


def save_distributed(original: Callable[..., Any], record: Record) -> Callable[..., Any]:
    def state_dict(self: Any) -> StateDict:
        if adams.is_stand_in(self.optimizer):  # also where the feature is off by now
            with _without_stocks_counting(original, USING_TE_OPTIMIZER=True):
                return original(self)
        if not (record.takes() and (adams.is_torchs(self.optimizer) or is_hybrid(self.optimizer))):
            return original(self)
        with _without_stocks_counting(original):
            saved = original(self)
        step = adams.common_step(self.optimizer)
        for group in saved["optimizer"]["param_groups"]:
            for name in _OF_THE_HYBRID:
                group.pop(name, None)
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
        if is_hybrid(adam):
            begin(adam)

        def load_into_adam(saved: StateDict) -> None:
            # These moments are the live ones, or else uninitialised. The checkpoint's come later.
            states = {index: _without_step(state) for index, state in saved["state"].items()}
            if not adam.state:
                for state in states.values():
                    for moment in state.values():
                        moment.zero_()
            load(_translated(adam, {**saved, "state": states}))

        with _without_stocks_counting(original), overriding(adam, load_state_dict=load_into_adam):
            original(self, state_dict)
        if is_hybrid(adam):  # so that its Adams hold the very state that it does
            adam._sync_hdo_state_to_sub_optimizers()
            adam._sync_sub_optimizers_state_to_hdo()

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
        tensors, adam = original(self, model_param), self.optimizer
        if not record.takes():
            return tensors  # type: ignore[no-any-return]
        if resuming.awaits_shards(self):
            # An fp32 shard is the model's own memory, where the checkpoint's weights go too.
            if model_param.dtype == torch.float32:
                tensors = {**tensors, "param": tensors["param"].detach().clone()}
            elif not tensors["param"].is_floating_point():  # the checkpoint may have whole masters
                tensors = {**tensors, "param": tensors["param"].to("cpu", torch.float32)}
        elif is_hybrid(adam) and tensors["exp_avg"].is_pinned():
            # A process that is forked to write them would share pinned pages with the next step.
            tensors = {name: each.clone() for name, each in tensors.items()}
        return _without_step(tensors) if adams.is_torchs(adam) or is_hybrid(adam) else tensors

    return get


def set_shards(original: Callable[..., Any], record: Record) -> Callable[..., Any]:
    """Before 0.21, stock copies every entry of the live state from `tensors`, the count too."""

    @torch.no_grad()  # in 0.16, an fp32 shard is a view that requires a gradient
    def set_(self: Any, model_param: Tensor, tensors: adams.State) -> None:
        adam, is_ours = self.optimizer, record.takes()
        loaded = tensors["param"]
        if is_ours or adams.is_stand_in(adam):
            tensors = {n: each for n, each in tensors.items() if n != "padding"}  # as 0.16 passes
            tensors = {**tensors, "param": masters.as_kept(self, model_param, loaded)}
        if not tensors["param"].is_floating_point() and masters.has_fractions(loaded):
            # The whole master tells another order of parameters, which its remainder cannot.
            resuming.sampled(self, model_param, {**tensors, "param": loaded})
        else:
            tensors = resuming.sampled(self, model_param, tensors)
        if is_ours and is_hybrid(adam):  # older releases leave its master as it was
            masters.in_fp32(self, model_param).copy_(tensors["param"])  # type: ignore[union-attr]
        if is_ours and adams.is_torchs(adam):
            state = adam.state[masters.shard_of(self, model_param)]
            tensors = {**tensors, "step": state.get("step")}
        return original(self, model_param, tensors)

    return set_


def _begins_a_load(optimizer: Any, record: Record) -> bool:
    """Whether we translate the state. A rank that alone has stepped aside still joins the check."""
    if is_expected(record) and optimizer.optimizer is not None:
        resuming.begin(optimizer)
    is_served = record.takes() and resuming.is_served(optimizer.optimizer)
    return is_served or adams.is_stand_in(optimizer.optimizer)


def _without_stocks_counting(
    method: Callable[..., Any], **more: bool
) -> contextlib.AbstractContextManager[None]:
    """It fails on a rank without state, and gives all parameters one tensor to count in."""
    return overriding(inspect.unwrap(method).__globals__, HAVE_APEX_OR_TE=True, **more)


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
        merged = {n: v for n, v in group.items() if n not in (*_OF_THE_HYBRID, "fused")}
        groups.append(_without_step({**live, **merged}))
        if is_hybrid(adam):  # each of its Adams may count in either place
            groups[-1]["step"] = int(count)
            for index, parameter in zip(group["params"], live["params"], strict=True):
                if "step" in adam.state.get(parameter, ()):
                    states[index] = {**states[index], "step": adams.step_tensor(count)}
        elif not adams.is_torchs(adam):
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
