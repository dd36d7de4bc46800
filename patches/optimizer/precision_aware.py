"""Transformer Engine's precision-aware Adam, where that is not installed.

Its state and its state dict are the same, so a checkpoint moves between the stacks. Our passes
usually take the place of its `step`.
"""

import itertools
from typing import Any

import torch
from torch import Tensor

from ...kernels.optimizer.in_torch import update
from ...ops.optimizer.passes import MOMENT_TYPES
from . import adams


def refuse_other_types(
    master_weight_dtype: Any, exp_avg_dtype: Any, exp_avg_sq_dtype: Any, capturable: bool
) -> None:
    refused = {
        f"--main-params-dtype {master_weight_dtype}": master_weight_dtype != torch.float32,
        f"--exp-avg-dtype {exp_avg_dtype}": exp_avg_dtype not in MOMENT_TYPES,
        f"--exp-avg-sq-dtype {exp_avg_sq_dtype}": exp_avg_sq_dtype not in MOMENT_TYPES,
        "--optimizer-cuda-graph": capturable,
    }
    if asked := [flag for flag, is_asked in refused.items() if is_asked]:
        flags = " and ".join(asked).replace("torch.float", "fp").replace("torch.uint8", "fp8")
        raise ValueError(
            f"Transformer Engine is not installed, and the precision-aware optimizer needs it for "
            f"{flags}. Without it, masters are fp32, and moments are fp32 or bf16."
        )


class FusedAdam(torch.optim.Optimizer):
    capturable = False

    def __init__(
        self,
        params: Any,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        *,
        bias_correction: bool = True,
        adam_w_mode: bool = True,
        capturable: bool = False,
        master_weights: bool = False,
        master_weight_dtype: torch.dtype = torch.float32,
        exp_avg_dtype: torch.dtype = torch.float32,
        exp_avg_sq_dtype: torch.dtype = torch.float32,
        use_decoupled_grad: bool = False,
        store_param_remainders: bool = False,
    ) -> None:
        refuse_other_types(master_weight_dtype, exp_avg_dtype, exp_avg_sq_dtype, capturable)
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        super().__init__(params, defaults | {"bias_correction": bias_correction})
        self.adam_w_mode, self.use_decoupled_grad = adam_w_mode, use_decoupled_grad
        self.master_weights, self.master_weight_dtype = master_weights, master_weight_dtype
        self.exp_avg_dtype, self.exp_avg_sq_dtype = exp_avg_dtype, exp_avg_sq_dtype
        self.store_param_remainders = store_param_remainders and master_weights

    def initialize_state(self, param: Tensor, store_param_remainders: bool | None = None) -> None:
        if store_param_remainders is None:
            store_param_remainders = adams.keeps_a_remainder(self, param)
        state = self.state[param]
        state["exp_avg"] = torch.zeros_like(param, dtype=self.exp_avg_dtype)
        state["exp_avg_sq"] = torch.zeros_like(param, dtype=self.exp_avg_sq_dtype)
        if store_param_remainders:
            state["master_param"] = torch.zeros_like(param, dtype=torch.int16)
        elif self.master_weights:
            state["master_param"] = param.detach().to(torch.float32, copy=True)

    def get_unscaled_state(self, param: Tensor, state_name: str) -> Tensor:
        value: Tensor = self.state[param][state_name]
        return value.float() if value.is_floating_point() else value

    def set_scaled_state(self, param: Tensor, state_name: str, unscaled_state: Tensor) -> None:
        if not self.state[param]:
            self.initialize_state(param)
        value = self.state[param][state_name]
        if value.is_floating_point() != unscaled_state.is_floating_point():
            raise ValueError(
                f"{state_name} is {value.dtype}, and cannot take {unscaled_state.dtype}."
            )
        value.copy_(unscaled_state)

    def state_dict(self) -> dict[str, Any]:
        saved, params = super().state_dict(), self._params()
        saved["state"] = {
            index: {name: self.get_unscaled_state(params[index], name) for name in state}
            for index, state in saved["state"].items()
        }
        return saved

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """torch's own would round the state to its parameter's type."""
        super().load_state_dict({**state_dict, "state": {}})
        indices = itertools.chain.from_iterable(g["params"] for g in state_dict["param_groups"])
        for index, param in zip(indices, self._params(), strict=True):
            for name, value in state_dict["state"].get(index, {}).items():
                is_remainder = name == "master_param" and adams.keeps_a_remainder(self, param)
                self.set_scaled_state(param, name, value if is_remainder else value.float())

    def zero_grad(self, set_to_none: bool = True) -> None:
        super().zero_grad(set_to_none)
        for param in self._params() if self.use_decoupled_grad else ():
            gradient = getattr(param, "decoupled_grad", None)
            param.decoupled_grad = None if set_to_none or gradient is None else gradient.zero_()

    def step(self, closure: Any = None) -> Any:
        loss = closure() if closure else None
        name = "decoupled_grad" if self.use_decoupled_grad else "grad"
        for group, states in zip(self.param_groups, adams.states(self), strict=True):
            group["step"] = group.get("step", 0) + 1
            coefficients = adams.coefficients_of(self, group, group["step"], 1.0)
            for param, state in zip(group["params"], states, strict=True):
                if (gradient := getattr(param, name, None)) is not None:
                    master, weight = adams.master_and_weight(param.detach(), state)
                    moments = state["exp_avg"], state["exp_avg_sq"]
                    update(coefficients, gradient, master, *moments, weight)
        return loss

    def _params(self) -> list[Any]:
        return [param for group in self.param_groups for param in group["params"]]
