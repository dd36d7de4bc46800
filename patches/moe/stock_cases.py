"""The layers and configs that stay with Megatron. local_experts.py judges the experts."""

import dataclasses
import functools
from typing import Any

from .._megatron import bypass
from .._megatron.modes import megatron
from . import bucket_order, partial_graphs, router_cases

_DISPATCHERS = ("MoEAllGatherTokenDispatcher", "MoEAlltoAllTokenDispatcher")
# We call the first as stock does, and leave the second's flag to stock.
_NOT_SKIPPED = "shared_experts_compute", "training_matches_inference_forward"
_DISPATCHER_STAGES = (
    *("wrap_layer_input", "preprocess", "dispatch_preprocess", "token_dispatch"),
    *("dispatch_postprocess", "combine_preprocess", "token_combine", "combine_postprocess"),
    *("finalize_layer_output", "get_expert_zero_copy_buffers"),
)
_WHOLE_PASS = ["route", "expert_compute", "postprocess"]

# Releases keep adding fields that begin so. Any that is not served must be at its default.
_WATCHED = (
    *("moe_", "activation_func_", "glu_", "use_te_activation_func", "batch_invariant_mode"),
    *("use_transformer_engine_op_fuser", "use_kitchen", "quant_recipe", "delay_wgrad_compute"),
    *("overlap_dispatch_backward_with_experts_wgrad", "expert_gtp_weight_remat_size"),
)
_WATCHED_EXACTLY = ("fp8", "fp4", "cpu_offloading", "moe_router_padding_for_quantization")
# How the fields begin that we serve, or that act only on the router, on shared experts, on other
# dispatchers or together with a watched field.
_SERVED = (
    *("moe_router_", "moe_aux_loss_coeff", "moe_z_loss_coeff", "moe_input_jitter_eps"),
    *("moe_enable_routing_replay", "moe_num_hash_layers", "moe_per_layer_logging"),
    *("moe_grad_scale_func", "moe_shared_expert_", "moe_layer_", "moe_ffn_hidden_size"),
    *("moe_grouped_gemm", "moe_permute_fusion", "moe_token_d", "moe_shortcut_"),
    *("moe_latent_size", "moe_use_norm_before_up_proj", "moe_paged_stash_"),
    *("moe_flex_", "moe_deepep_", "moe_hybridep_", "moe_ncclep_"),
    *("moe_pad_experts_for_cuda_graph_inference", "activation_func_clamp_value"),
    "glu_linear_offset",
)
# These concern the experts alone, and those the router and the dispatcher.
_OF_EXPERTS = ("fp8",)
_OF_DISPATCH = (
    *("moe_expert_capacity_factor", "moe_pad_expert_input_to_capacity", "moe_enable_deepep"),
    "moe_expert_rank_capacity_factor",
)
_OFFLOADED = {"expert_fc1", "moe_act", "fused_group_mlp"}


def why_stock(forward: Any, layer: Any, intermediate_tensors: Any) -> str | None:
    config, dispatcher = layer.config, layer.token_dispatcher
    if intermediate_tensors is not None or layer.fwd_execution_map != _WHOLE_PASS:
        return "Megatron's partial CUDA graphs run the layer's stages one by one"
    if layer.training and config.tensor_model_parallel_size > 1 and not config.sequence_parallel:
        return "Megatron refuses tensor parallelism without sequence parallelism"
    if config.moe_latent_size and layer.shared_expert_overlap:
        return "Megatron refuses to overlap shared experts with latent projections"
    # The experts may hold a copy of the config.
    copy = getattr(layer.experts, "config", config)
    others = _OF_EXPERTS if _can_serve_in_parts(layer) else ()
    return (
        _unserved_field(config, others)
        or (None if copy is config else _unserved_field(copy, others))
        or bypass.why_other_class(dispatcher, _DISPATCHERS)
        or bypass.why_not_body(forward, layer, but=_NOT_SKIPPED)
        or bypass.why_not(dispatcher, *_DISPATCHER_STAGES)
        or _may_exceed_top_k(layer)
        or bucket_order.why_stock(layer)
        or partial_graphs.why_stock(layer)
    )


def why_own_experts(experts: Any) -> str | None:
    """Where `why_stock` has not passed their config."""
    config = getattr(experts, "config", None)
    return config and _unserved_field(config, (*_OF_DISPATCH, *_OF_EXPERTS))


def is_only_the_dispatch(layer: Any) -> bool:
    """Whether the router can be ours, in a layer that is Megatron's."""
    others = *_OF_DISPATCH, *_OF_EXPERTS
    return _can_serve_in_parts(layer) and not _unserved_field(layer.config, others)


def _can_serve_in_parts(layer: Any) -> bool:
    """Under fp8, Transformer Engine has its own checkpoints, and its graphs hold its own router."""
    return layer.config.cuda_graph_impl == "none" and not layer.moe_layer_recompute


@functools.cache
def _defaults() -> tuple[tuple[str, Any], ...]:
    fields = dataclasses.fields(megatron("transformer.transformer_config").TransformerConfig)
    return tuple(
        (field.name, field.default)
        for field in fields
        if field.name in _WATCHED_EXACTLY
        or (field.name.startswith(_WATCHED) and not field.name.startswith(_SERVED))
    )


def _unserved_field(config: Any, but: tuple[str, ...]) -> str | None:
    for name, default in _defaults():
        if (value := getattr(config, name, None)) and value != default and name not in but:
            return f"{name} is set"
    if config.fine_grained_activation_offloading and _OFFLOADED & set(config.offload_modules):
        return "the experts' activations are offloaded"
    return None


def _may_exceed_top_k(layer: Any) -> str | None:
    """The other dispatcher holds every router to k experts a token, as we do."""
    if type(layer.token_dispatcher).__name__ != "MoEAllGatherTokenDispatcher":
        return None
    return router_cases.why_users_code_decides(layer.router)
