"""The two Adams that Megatron builds. torch's counts steps for each parameter, and Transformer
Engine's for each group.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...kernels.internals import add_to_each, has_step_hooks
from ...ops.optimizer.passes import Coefficients, coefficients
from .._megatron import bypass

State = dict[str, Tensor]
_OPTIONS = ("master_weights", "use_decoupled_grad", "capturable")
_GROUP_OPTIONS = ("amsgrad", "maximize", "capturable", "differentiable", "fused")


def is_torchs(adam: Any) -> bool:
    return type(adam) in (torch.optim.Adam, torch.optim.AdamW)


def is_transformer_engines(adam: Any) -> bool:
    cls = type(adam)
    return cls.__name__ == "FusedAdam" and cls.__module__.startswith("transformer_engine.")


def unsupported(adam: Any) -> str | None:
    if not is_torchs(adam) and not is_transformer_engines(adam):
        return f"the inner optimizer is {type(adam).__module__}.{type(adam).__name__}"
    if has_step_hooks(adam) or bypass.why_not(adam, "step"):
        return "the inner optimizer's step is wrapped or has hooks"
    for name in _OPTIONS:
        if getattr(adam, name, False):
            return f"the inner optimizer has {name} set"
    for name in "exp_avg_dtype", "exp_avg_sq_dtype":
        if getattr(adam, name, torch.float32) != torch.float32:
            return f"the inner optimizer has {name} set"
    for group in adam.param_groups:
        for name in _GROUP_OPTIONS:
            if group.get(name):
                return f"a parameter group has {name} set"
    return None


def states(adam: Any) -> list[list[State]]:
    """Each parameter's state, by group. What is missing is made as `adam` would make it."""
    found = [list(map(adam.state.__getitem__, group["params"])) for group in adam.param_groups]
    counts = is_torchs(adam)
    for group, group_states in zip(adam.param_groups, found, strict=True):
        for parameter, state in zip(group["params"], group_states, strict=True):
            if counts and "step" not in state:
                state["step"] = step_tensor(0)
            if "exp_avg" not in state:
                state["exp_avg"] = torch.zeros_like(parameter)
                state["exp_avg_sq"] = torch.zeros_like(parameter)
    return found


def step_tensor(step: float) -> Tensor:
    return torch.tensor(float(step), dtype=torch.float32, device="cpu")


def steps_taken(adam: Any, states: Sequence[Sequence[State]]) -> list[set[float]]:
    """For each group, the counts that its parameters have."""
    if is_torchs(adam):
        return [{state["step"].item() for state in group} for group in states]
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
        add_to_each(counts, step_tensor(1), alpha=1.0)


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
