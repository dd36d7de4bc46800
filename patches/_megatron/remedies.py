"""What a user can change so that a call which went to stock is ours again."""

import re
import sys

_CONFIGS = {
    "megatron.core.transformer.transformer_config": "TransformerConfig",
    "megatron.core.optimizer.optimizer_config": "OptimizerConfig",
}
_BY_CAUSE = {
    "MoEFlexTokenDispatcher": "set moe_token_dispatcher_type='alltoall'",
    "batch-invariant": "turn off batch_invariant_mode",
    "cross_entropy_fusion_impl is": "set cross_entropy_fusion_impl='native'",
    "activations are offloaded|: offload_": "take these modules out of offload_modules",
    "replays its choices": "turn off moe_enable_routing_replay",
    "recompute_mlp is set": "take mlp out of recompute_modules",
    r"recompute_\w+_layernorm is set": "take layernorm out of recompute_modules",
}


def remedy_for(cause: str) -> str:
    """Empty where no option is the cause, as for a hook."""
    if named := re.search(r": (\w+) (is set$|needs )", cause):
        configs = (getattr(sys.modules.get(home), name, None) for home, name in _CONFIGS.items())
        if any(named[1] in getattr(config, "__dataclass_fields__", ()) for config in configs):
            return f"turn off {named[1]}"
    return next((text for pattern, text in _BY_CAUSE.items() if re.search(pattern, cause)), "")
