"""The flags that assume Transformer Engine: those that we serve otherwise, and those we refuse."""

import importlib.util
import inspect
import weakref
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch.nn.functional as F

from ..._engine import Record
from .._megatron import fp8
from .._megatron.overrides import overriding
from .._megatron.refusal import refuse
from .presence import stands_in

# Each only chooses a kernel. It is turned off, and this does its work.
_SERVED_BY = {
    "apply_rope_fusion": "our rotary kernel",
    "fused_single_qkv_rope": "our rotary kernel",
    "fused_residual_rmsnorm": "our norm",
    "use_te_activation_func": "our activations, or Megatron's",
    "use_transformer_engine_op_fuser": "the separate layers",
    "moe_use_grouped_tensor": "our grouped GEMMs, or one for each expert",
    "moe_permute_fusion": "our sort, or Megatron's unfused permutation",
    "moe_router_fusion": "our router's kernels, or Megatron's unfused router",
    "moe_router_aux_loss_fusion": "our router's kernels, or Megatron's unfused loss",
    "moe_router_padding_for_fp8": "our casts, which pad themselves",
    "moe_router_padding_for_quantization": "our casts, which pad themselves",
    "symmetric_ar_type": "the usual all-reduce",
}
_BECOMES = {
    "symmetric_ar_type": None,
    "cross_entropy_fusion_impl": "native",
    "moe_grouped_gemm": True,  # it also decides the names of the experts' weights
}

# Fields of a config, or of the parsed arguments. They change the arithmetic or need its modules.
_REFUSED = (
    *("fp8_param", "fp8_param_gather", "fp4", "fp4_param", "fp4_param_gather"),
    *("quant_recipe", "qk_clip", "log_max_attention_logit"),
    *("cpu_offloading", "delay_wgrad_compute", "overlap_dispatch_backward_with_experts_wgrad"),
    *("moe_single_grouped_weight", "moe_single_grouped_bias", "moe_paged_stash"),
    *("external_cuda_graph", "use_grouped_gemm_for_shared_expert", "cache_mla_latents"),
)
_REFUSED_VALUES = {
    "cuda_graph_impl": "transformer_engine",
    "transformer_impl": "inference_optimized",
}
# The flags that are not named after their fields.
_FLAGS = {
    "fp8_param": "--fp8-param-gather",
    "fp4": "--fp4-format",
    "fp4_param": "--fp4-param-gather",
    "quant_recipe": "--te-precision-config-file",
    "cpu_offloading": "--cpu-offloading-num-layers",
}
_WATCHED = {*_SERVED_BY, *_BECOMES, "masked_softmax_fusion", "fp8", *_REFUSED, *_REFUSED_VALUES}
_in_use = weakref.WeakValueDictionary[int, Any]()  # the configs of stand-ins, by id


def refusing(original: Callable[..., Any], record: Record) -> Callable[..., Any]:
    def validate(settings: Any, *args: Any, **kwargs: Any) -> Any:
        _refuse(settings, record)
        return original(settings, *args, **kwargs)

    return validate


def validating_arguments(original: Callable[..., Any], record: Record) -> Callable[..., Any]:
    def validate_args(args: Any, *more: Any, **kwargs: Any) -> Any:
        _refuse(args, record)
        if getattr(args, "cross_entropy_fusion_impl", None) != "te" or not stands_in(record):
            return original(args, *more, **kwargs)
        with overriding(args, cross_entropy_fusion_impl="native"):  # it asks for a recent release
            return original(args, *more, **kwargs)

    return validate_args


def serving(original: Callable[..., None], record: Record) -> Callable[..., None]:
    namespace = inspect.unwrap(original).__globals__
    _watch(namespace["TransformerConfig"], record)

    def __post_init__(self: Any) -> None:
        _refuse(self, record)
        _serve(self, record)
        packs = any(
            getattr(self, field, None)
            for field in ("sequence_packing_scheduler", "dynamic_context_parallel")
        )
        if not ((packs or self.fp8) and stands_in(record)):
            return original(self)
        if packs:
            record.note("sequence_packing_scheduler is served by our attention", warn=False)
        with overriding(namespace, is_te_min_version=lambda *_, **__: True):
            original(self)

    return __post_init__


def admit(config: Any) -> None:
    """A stand-in is being built. Until then, a script may set a flag and take it back."""
    refuse(**_unserved(config))
    _in_use[id(config)] = config


def refuse_another_gelu(config: Any, flag: str) -> None:
    """The fused operations have only the tanh formula, and Megatron's plain GELU is the erf one."""
    is_tanh = config.bias_activation_fusion or config.use_te_activation_func
    if config.activation_func is F.gelu and not is_tanh:
        raise ValueError(
            f"With {flag}, Transformer Engine would compute GELU by the tanh formula, and it is "
            "not installed. Set bias_activation_fusion for that formula, or leave the flag out."
        )


def _watch(config_class: Any, record: Record) -> None:
    """Trainers set flags after the config is built. It inherits this method, so no patch can."""
    assign = config_class.__setattr__

    def __setattr__(self: Any, name: str, value: Any) -> None:
        is_late = name in _WATCHED and value and name in vars(self)
        if is_late and _in_use.get(id(self)) is self:
            refuse(**_unserved(SimpleNamespace(**{name: value})))
        assign(self, name, value)
        if is_late:
            _serve(self, record)

    config_class.__setattr__ = __setattr__


def _refuse(settings: Any, record: Record) -> None:
    if (asked := _unserved(settings)) and stands_in(record):
        refuse(**asked)


def _unserved(settings: Any) -> dict[str, Any]:
    values = {field: getattr(settings, field, None) for field in (*_REFUSED, *_REFUSED_VALUES)}
    return dict.fromkeys(fp8.unserved(settings), True) | {
        f"{_FLAGS.get(field, '--' + field.replace('_', '-'))} ({field}={value!r})": True
        for field, value in values.items()
        if value and value == _REFUSED_VALUES.get(field, value)
    }


def _serve(config: Any, record: Record) -> None:
    servers = _servers(config)
    if not (servers and stands_in(record)):
        return
    if "use_transformer_engine_op_fuser" in servers:
        refuse_another_gelu(config, "use_transformer_engine_op_fuser")
    for field, server in servers.items():
        record.note(f"{field} is served by {server}", warn=False)
        vars(config)[field] = _BECOMES.get(field, False)


def _servers(config: Any) -> dict[str, str]:
    """What serves each of the config's flags that Megatron alone could not."""
    servers = dict(_SERVED_BY)
    if config.masked_softmax_fusion and not importlib.util.find_spec("scaled_masked_softmax_cuda"):
        servers["masked_softmax_fusion"] = "our attention, or torch's softmax"
    if config.cross_entropy_fusion_impl == "te":
        servers["cross_entropy_fusion_impl"] = "our loss, or Megatron's native one"
    if config.num_moe_experts:
        servers["moe_grouped_gemm"] = _SERVED_BY["moe_use_grouped_tensor"]
    varies = config.activation_func_clamp_value is not None or config.glu_linear_offset
    if config.activation_func is F.gelu or varies:
        # Megatron's own activation would differ, so the flag stays on and selects our stand-in.
        del servers["use_te_activation_func"]
    return {field: server for field, server in servers.items() if getattr(config, field, None)}
