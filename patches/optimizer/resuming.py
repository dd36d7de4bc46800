"""Before the first update after a load, looks for a distributed state that cannot be right."""

from typing import Any

from ..._engine import Record
from . import adams
from .plan import plan_for

_LOADED = "_mega_adapt_loaded"  # on the optimizer: whether its moments came, until the next step
_UNDERFLOW = 1e-3  # fp16 rounds tiny weights to zero


def expect_moments(optimizer: Any) -> None:
    setattr(optimizer, _LOADED, False)


def got_moments(optimizer: Any) -> None:
    setattr(optimizer, _LOADED, True)


def check(optimizer: Any, record: Record) -> None:
    if (loaded := vars(optimizer).get(_LOADED)) is None:
        return
    if not loaded:
        _refuse_blank_moments(optimizer.optimizer)
    elif not _matches_the_weights(optimizer):
        record.note(
            "the optimizer's loaded parameters are not the model's weights, and this step will "
            "replace those. If the checkpoint is from another layer spec, its parameters lie in "
            "another order: save it with distrib_optim_sharding_type='fully_reshardable' "
            "(--dist-ckpt-optim-fully-reshardable)"
        )
    delattr(optimizer, _LOADED)


def _refuse_blank_moments(adam: Any) -> None:
    step, states = adams.common_step(adam), adam.state.values()
    if step and states and not any(state["exp_avg_sq"].any() for state in states):
        raise RuntimeError(
            f"The distributed optimizer was given the state of step {step} without Adam's moments, "
            "which its state_dict() leaves out. Call load_parameter_state() too, or save and load "
            "its sharded_state_dict()."
        )


def _matches_the_weights(optimizer: Any) -> bool:
    """Only 16-bit weights can tell, as fp32 ones are themselves the optimizer's parameters."""
    config = optimizer.config
    if config.use_precision_aware_optimizer or config.optimizer_cpu_offload:
        return True
    plan = plan_for(optimizer)
    for shard in () if plan.unsupported else plan.shards:
        weight = shard.model_parameter.view(-1)[shard.start :][: shard.parameter.numel()]
        if (shard.parameter - weight).norm() > 0.1 * shard.parameter.norm() + _UNDERFLOW:
            return False
    return True
