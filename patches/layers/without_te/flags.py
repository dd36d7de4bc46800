"""The flags that assume Transformer Engine: those that we serve otherwise, and those we refuse."""

import importlib.util
from collections.abc import Callable
from typing import Any

from ...._engine import Record
from .presence import stands_in

# Each only chooses a kernel. It is turned off, and this does its work.
_SERVED_BY = {
    "apply_rope_fusion": "our rotary kernel",
    "fused_single_qkv_rope": "our rotary kernel",
    "fused_residual_rmsnorm": "our norm",
    "use_te_activation_func": "our activations, or Megatron's",
    "use_transformer_engine_op_fuser": "the separate layers",
    "moe_use_grouped_tensor": "our grouped products, or one for each expert",
    "moe_permute_fusion": "our sort, or Megatron's unfused permutation",
    "moe_router_fusion": "our router's kernels, or Megatron's unfused router",
    "moe_router_aux_loss_fusion": "our router's kernels, or Megatron's unfused loss",
    "symmetric_ar_type": "the usual all-reduce",
}
_BECOMES = {
    "symmetric_ar_type": None,
    "cross_entropy_fusion_impl": "native",
    "moe_grouped_gemm": True,  # it also decides the names of the experts' weights
}

# Fields of a config, or of the parsed arguments. They change the arithmetic or need its modules.
_REFUSED = (
    *("fp8", "fp8_param", "fp8_param_gather", "fp4", "fp4_param", "fp4_param_gather"),
    *("quant_recipe", "use_precision_aware_optimizer", "qk_clip", "log_max_attention_logit"),
    *("cpu_offloading", "delay_wgrad_compute", "overlap_dispatch_backward_with_experts_wgrad"),
    *("moe_single_grouped_weight", "moe_single_grouped_bias", "moe_paged_stash"),
    "external_cuda_graph",
)
_REFUSED_VALUES = {
    "cuda_graph_impl": "transformer_engine",
    "transformer_impl": "inference_optimized",
}
# The flags that are not named after their fields.
_FLAGS = {
    "fp8": "--fp8-format",
    "fp8_param": "--fp8-param-gather",
    "fp4": "--fp4-format",
    "fp4_param": "--fp4-param-gather",
    "quant_recipe": "--te-precision-config-file",
    "cpu_offloading": "--cpu-offloading-num-layers",
}


def refusing(original: Callable[..., Any], record: Record) -> Callable[..., Any]:
    def validate(settings: Any, *args: Any, **kwargs: Any) -> Any:
        _refuse(settings, record)
        return original(settings, *args, **kwargs)

    return validate


def serving(original: Callable[..., None], record: Record) -> Callable[..., None]:
    def __post_init__(self: Any) -> None:
        _refuse(self, record)
        servers = _servers(self)
        if servers and stands_in(record):
            for field, server in servers.items():
                record.note(f"{field} is served by {server}", warn=False)
                setattr(self, field, _BECOMES.get(field, False))
        original(self)

    return __post_init__


def _refuse(settings: Any, record: Record) -> None:
    values = {field: getattr(settings, field, None) for field in (*_REFUSED, *_REFUSED_VALUES)}
    asked = [
        f"{_FLAGS.get(field, '--' + field.replace('_', '-'))} ({field}={value!r})"
        for field, value in values.items()
        if value and value == _REFUSED_VALUES.get(field, value)
    ]
    if asked and stands_in(record):
        raise ValueError(
            f"Transformer Engine is not installed, and mega_adapt cannot stand in for it with "
            f"{', '.join(asked)}. Leave that out, or install Transformer Engine."
        )


def _servers(config: Any) -> dict[str, str]:
    """What serves each of the config's flags that Megatron alone could not."""
    servers = dict(_SERVED_BY)
    if config.masked_softmax_fusion and not importlib.util.find_spec("scaled_masked_softmax_cuda"):
        servers["masked_softmax_fusion"] = "our attention, or torch's softmax"
    if config.cross_entropy_fusion_impl == "te":
        servers["cross_entropy_fusion_impl"] = "our loss, or Megatron's native one"
    if config.num_moe_experts:
        servers["moe_grouped_gemm"] = _SERVED_BY["moe_use_grouped_tensor"]
    return {field: server for field, server in servers.items() if getattr(config, field, None)}
