"""What all our stand-ins for Transformer Engine's modules share."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..._engine import Record
from .._megatron.refusal import refuse

# Attributes that keep the value they were built with, or stay off where a stand-in lacks them.
# Transformer Engine's others are read at each call, or change no result.
FIXED = frozenset(
    {
        *("use_bias", "apply_bias", "return_bias", "te_return_bias", "gemm_bias_unfused_add"),
        *("normalization", "num_virtual_experts", "single_grouped_weight", "single_grouped_bias"),
        *("fp8", "fp8_calibration", "fp8_meta", "primary_weights_in_fp8", "quantizers"),
        *("te_quant_params", "activation_dtype", "param_init_meta", "get_rng_state_tracker"),
        *("delay_wgrad_compute", "wgrad_store", "wgrad_accumulation_and_reduce_hooks"),
        *("qkv_format", "softmax_type", "bottom_right_diagonal", "return_max_logit"),
        *("load_balancing_strategy", "flash_attention", "fused_attention", "unfused_attention"),
        # Of Megatron's own layers, which ours are instances of.
        *("skip_bias_add", "gather_output", "input_is_parallel", "explicit_expert_comm"),
    }
)


class StandIn(torch.nn.Module):
    """Has the `_extra_state` entry, where Transformer Engine keeps its fp8 scales.

    It is written empty, as it is there without fp8, and a state may be loaded with or without it.
    """

    record: Record | None = None  # of the patch that offers the class

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        if cls.record:
            cls.record.note()
        return super().__new__(cls)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in FIXED and (value or None) != (getattr(self, name, None) or None):
            refuse(**{f"{type(self).__name__}.{name} changed to {value!r}": True})
        super().__setattr__(name, value)

    def get_extra_state(self) -> Tensor:
        return torch.empty(0, dtype=torch.uint8, device="cpu")

    def set_extra_state(self, state: Any) -> None:
        pass

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any, **kwargs: Any) -> Any:
        state_dict.setdefault(f"{prefix}_extra_state")
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)


class WithWeights(StandIn):
    """Its parameters may wait on the meta device. They get their values when they get storage."""

    def _initialize(self, name: str, values: Tensor) -> None:
        raise NotImplementedError

    def reset_parameters(self, defer_init: bool = False) -> None:
        if defer_init:
            return
        for name, parameter in self.named_parameters(recurse=False):
            if not parameter.is_meta:
                self._fill(name, parameter)
        if any(parameter.is_meta for parameter in self.parameters(recurse=False)):
            device = torch.cuda.current_device()
            self._apply(lambda t: torch.empty_like(t, device=device) if t.is_meta else t, False)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        waiting = {name: vars(p) for name, p in self.named_parameters(recurse=False) if p.is_meta}
        super()._apply(fn, recurse)
        for name, marks in waiting.items():
            parameter = self.get_parameter(name)
            # torch has made a new parameter, which does not say how its gradient is reduced.
            vars(parameter).update(marks | vars(parameter))
            if not parameter.is_meta:
                self._fill(name, parameter)
        return self

    @torch.no_grad()
    def _fill(self, name: str, parameter: Any) -> None:
        self._initialize(
            name, parameter.to_local() if hasattr(parameter, "to_local") else parameter
        )


def device_for(config: Any) -> Any:
    if config.use_cpu_initialization:
        return None  # the default, as for Megatron's own layers
    return "meta" if config.init_model_with_meta_device else torch.cuda.current_device()
