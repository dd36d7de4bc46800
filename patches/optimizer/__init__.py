"""The `optimizer` feature: a step in two passes, and checkpoints that resume on either stack."""

import functools

from ..._engine import Feature, Patch, deferred_imports

with deferred_imports(__name__):  # they import torch
    from . import building as _building
    from . import checkpoints as _checkpoints
    from . import masters as _masters
    from . import step as _step

_PLAIN = ("megatron.core.optimizer.optimizer",)
_CONFIG = ("megatron.core.optimizer.optimizer_config",)
_DISTRIBUTED = ("megatron.core.optimizer.distrib_optimizer",)

# They watch every call, since all ranks check a loaded state together.
_load = functools.partial(Patch, mode="watch")
_apart = functools.partial(Patch, mode="watch", apart=True, optional=True)

OPTIMIZER = Feature(
    "optimizer",
    swaps=True,
    quiets=("Transformer Engine and Apex are not installed. Falling back",),
    patches=(
        Patch("ChainedOptimizer.step", _PLAIN, _step.fused, mode="watch"),
        # These two run only in a script that builds its optimizer by hand.
        Patch("MixedPrecisionOptimizer.step", _PLAIN, _step.fused, mode="watch"),
        Patch("FP32Optimizer.step", _PLAIN, _step.fused, mode="watch"),
        _load("FP32Optimizer.load_state_dict", _PLAIN, _checkpoints.load_plain),
        _load("Float16OptimizerWithFloat16Params.load_state_dict", _PLAIN, _checkpoints.load_plain),
        _load("DistributedOptimizer.state_dict", _DISTRIBUTED, _checkpoints.save_distributed),
        _load("DistributedOptimizer.load_state_dict", _DISTRIBUTED, _checkpoints.load_distributed),
        _load(
            "DistributedOptimizer._get_main_param_and_optimizer_states",
            _DISTRIBUTED,
            _checkpoints.get_shards,
        ),
        _load(
            "DistributedOptimizer._set_main_param_and_optimizer_states",
            _DISTRIBUTED,
            _checkpoints.set_shards,
        ),
        _apart(
            "DistributedOptimizer._copy_model_params_to_main_params",
            _DISTRIBUTED,
            _masters.reloading,
        ),
        _apart("OptimizerConfig.__post_init__", _CONFIG, _building.finding_our_adam),
        _apart("OptimizerConfig.validate", _CONFIG, _building.finding_our_adam),
        _apart("OptimizerConfig.finalize_optimizer_config", _CONFIG, _building.finding_our_adam),
        _apart(
            "_get_megatron_optimizer_based_on_param_groups",
            ("megatron.core.optimizer",),
            _building.with_our_adam,
        ),
    ),
)
