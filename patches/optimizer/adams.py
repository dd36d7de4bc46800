"""The two Adams that Megatron builds. torch's counts steps for each parameter. Transformer
Engine's counts them for each group and may hold the masters, as our stand-in for it does.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..._engine import owner
from ...kernels.internals import add_to_each, step_hooks
from ...ops.optimizer.passes import MOMENT_TYPES, Coefficients, coefficients
from .._megatron import bypass

State = dict[str, Tensor]
MOMENTS = "exp_avg", "exp_avg_sq"
_GROUP_OPTIONS = ("amsgrad", "maximize", "capturable", "differentiable")
_STAND_IN = f"{__package__}.precision_aware"


def is_torchs(adam: Any) -> bool:
    return type(adam) in (torch.optim.Adam, torch.optim.AdamW)


def is_stand_in(adam: Any) -> bool:
    return type(adam).__module__ == _STAND_IN


def is_transformer_engines(adam: Any) -> bool:
    cls = type(adam)
    is_tes = cls.__name__ == "FusedAdam" and cls.__module__.startswith("transformer_engine.")
    return is_tes or is_stand_in(adam)


def unsupported(adam: Any) -> str | None:
    if not is_torchs(adam) and not is_transformer_engines(adam):
        return f"the inner optimizer is {type(adam).__module__}.{type(adam).__name__}"
    # Those of the offloaded optimizer copy the weights back, as we do.
    if not all(map(owner.is_megatrons, step_hooks(adam))) or bypass.why_not(adam, "step"):
        return "the inner optimizer's step is wrapped or has hooks"
    if getattr(adam, "capturable", False):
        return "the inner optimizer has capturable set"
    if getattr(adam, "master_weights", False) and not hasattr(adam, "store_param_remainders"):
        return "the inner optimizer holds the masters, and is from before Transformer Engine 2.1"
    types = {"master_weight": (torch.float32,), **dict.fromkeys(MOMENTS, MOMENT_TYPES)}
    for name, served in types.items():
        if (dtype := getattr(adam, f"{name}_dtype", torch.float32)) not in served:
            return f"{name}_dtype is {dtype}"
    for group in adam.param_groups:
        for name in _GROUP_OPTIONS:
            if group.get(name):
                return f"a parameter group has {name} set"
    return None


def keeps_a_remainder(adam: Any, parameter: Tensor) -> bool:
    return getattr(adam, "store_param_remainders", False) and parameter.dtype is torch.bfloat16


def master_and_weight(parameter: Tensor, state: State) -> tuple[Tensor, Tensor | None]:
    """What Adam updates, and what it copies that to. An fp32 parameter's copy is only saved."""
    held = state.get("master_param")
    return (parameter, held) if held is None or parameter.itemsize == 4 else (held, parameter)


def states(adam: Any) -> list[list[State]]:
    """Each parameter's state, by group. What is missing is made as `adam` would make it."""
    found = [list(map(adam.state.__getitem__, group["params"])) for group in adam.param_groups]
    counts = is_torchs(adam)
    for group, group_states in zip(adam.param_groups, found, strict=True):
        for parameter, state in zip(group["params"], group_states, strict=True):
            if counts and "step" not in state:
                state["step"] = step_tensor(0).to(parameter.device if group["fused"] else "cpu")
            if "exp_avg" in state:
                continue
            if counts or not hasattr(adam, "store_param_remainders"):
                state |= {name: torch.zeros_like(parameter) for name in MOMENTS}
            else:
                adam.initialize_state(parameter, keeps_a_remainder(adam, parameter))
    return found


def step_tensor(step: float) -> Tensor:
    return torch.tensor(float(step), dtype=torch.float32, device="cpu")


def steps_taken(adam: Any, states: Sequence[Sequence[State]]) -> list[set[float]]:
    """For each group, the counts that its parameters have."""
    if is_torchs(adam):
        counts = ([state["step"] for state in group] for group in states)
        return [set(torch.stack(group).tolist()) if group else set() for group in counts]
    return [{group.get("step", 0)} for group in adam.param_groups]


def coefficients_of(
    adam: Any, group: dict[str, Any], step: float, gradient_scale: float
) -> Coefficients:
    if is_torchs(adam):
        decoupled = group["decoupled_weight_decay"]
    else:
        decoupled, step = adam.adam_w_mode, step if group["bias_correction"] else math.inf
    return coefficients(
        step=step,
        lr=float(group["lr"]),
        betas=(float(group["betas"][0]), float(group["betas"][1])),
        eps=group["eps"],
        weight_decay=group["weight_decay"],
        decoupled=bool(decoupled),
        gradient_scale=gradient_scale,
    )


def count_step(adam: Any, states: Sequence[Sequence[State]]) -> None:
    if not is_torchs(adam):
        for group in adam.param_groups:
            group["step"] = group.get("step", 0) + 1
    elif counts := [state["step"] for group in states for state in group]:
        add_to_each(counts, step_tensor(1).to(counts[0].device), alpha=1.0)


def count_in_empty_groups(adam: Any) -> None:
    """A checkpoint takes the count from one rank, which may hold none of these parameters."""
    if is_torchs(adam):
        for group in adam.param_groups:
            if not group["params"]:
                group["step"] = group.get("step", 0) + 1


def common_step(adam: Any) -> int:
    """The one count that a checkpoint holds for all parameters."""
    counts = [state["step"] for state in adam.state.values() if "step" in state]
    counts = counts or [group.get("step", 0) for group in adam.param_groups]
    return max(map(int, counts), default=0)
