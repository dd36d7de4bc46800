"""Masters that an inner optimizer holds: in fp32, or as the remainders of bf16 weights."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..._engine import Record
from ...kernels.optimizer import remainders
from ...ops.optimizer.passes import PLAIN
from . import adams, offloaded


def shard_of(optimizer: Any, model_param: Tensor) -> Any:
    """The inner optimizer's parameter for it."""
    group, place = optimizer.model_param_group_index_map[model_param]
    return optimizer.optimizer.param_groups[group]["params"][place]


def in_fp32(optimizer: Any, model_param: Tensor) -> Tensor | None:
    """The copy that the next update starts from, if there is one."""
    adam, shard = optimizer.optimizer, shard_of(optimizer, model_param)
    if offloaded.is_hybrid(adam):
        return adam.param_to_inner_param[shard]  # type: ignore[no-any-return]
    if getattr(adam, "master_weights", False) and shard.itemsize == 2:
        master = adam.state.get(shard, {}).get("master_param")
        return master if master is not None and master.dtype is torch.float32 else None
    return getattr(model_param, "main_param", None)


def as_kept(optimizer: Any, model_param: Tensor, loaded: Tensor) -> Tensor:
    """A checkpoint's master or remainder, as the one of the two that this optimizer keeps.

    Most formats give a remainder as floats, so we go by its values. The weights are loaded first.
    """
    shard = shard_of(optimizer, model_param)
    if model_param.dtype is not torch.bfloat16 or type(model_param.data) not in PLAIN:
        return loaded
    is_remainder = not loaded.is_floating_point()
    if not has_fractions(loaded):
        held = optimizer._get_model_param_range_map(model_param)["param"]
        weight = model_param.detach().view(-1)[held.start : held.end].to(loaded.device)
        is_remainder = is_remainder or not loaded.equal(weight.to(loaded.dtype))
    if adams.keeps_a_remainder(optimizer.optimizer, shard):
        return loaded.short() if is_remainder else remainders.beside_the_nearest(loaded.float())
    return remainders.joined(weight, loaded.short()) if is_remainder else loaded


def has_fractions(loaded: Tensor) -> bool:
    """Whether it can only be a whole master. A NaN counts as a fraction."""
    return loaded.is_floating_point() and bool(loaded.frac().any() or loaded.isnan().any())


def reloading(original: Callable[..., Any], record: Record) -> Callable[..., Any]:
    """Stock leaves these masters as they are, and its next step would undo the new weights."""

    @torch.no_grad()
    def _copy_model_params_to_main_params(self: Any, *args: Any, **kwargs: Any) -> Any:
        adam = self.optimizer
        if record.enabled and offloaded.is_hybrid(adam):
            # Before 0.21, stock misses those of fp32 weights.
            for shard, master in adam.gpu_params_map_cpu_copy.items():
                master.copy_(shard)
        elif record.enabled and getattr(adam, "master_weights", False):
            for shard, state in adam.state.items():
                if "master_param" in state and type(shard) in PLAIN:
                    _follow(adam, shard)
        return original(self, *args, **kwargs)

    return _copy_model_params_to_main_params


def _follow(adam: Any, shard: Tensor) -> None:
    """Where the weights are as they were, the masters keep their low bits."""
    if not adams.keeps_a_remainder(adam, shard):
        master = adam.get_unscaled_state(shard, "master_param").to(shard.device)
        new = master.where(master.to(shard.dtype) == shard, shard.float())
        adam.set_scaled_state(shard, "master_param", new)
