"""When a router's own `routing` runs in place of our kernel. The answer may differ by rank."""

import functools
import inspect
import sys
from types import CodeType
from typing import Any

import torch
from torch import Tensor

from ...kernels.moe.routing_options import MOST_EXPERTS
from ...ops._device import why_unsupported
from .._megatron import bypass, swift
from .._megatron.modes import is_batch_invariant

ROUTER, UTILS = (f"megatron.core.transformer.moe.{name}" for name in ("router", "moe_utils"))

# The kernel does the work of these, or they are handed its results in place of Megatron's.
_METHODS = (
    "forward",
    "routing",
    "apply_z_loss",
    "_apply_aux_loss",
    "_apply_seq_aux_loss",
    "_apply_global_aux_loss",
    "_apply_expert_bias",
)
_FUNCTIONS = (
    "topk_routing_with_score_function",
    "group_limited_topk",
    "_topk_routing_output",
    "compute_routing_scores_for_aux_loss",
    "compute_normalized_router_scores",
    "z_loss_func",
    "get_tokens_per_expert_and_token_count",
    "switch_load_balancing_loss_func",
)
# These run as in stock.
_LOGGING: tuple[str, ...] = "get_moe_metrics_tracker", "save_to_aux_losses_tracker"
# One that uses any other name has a step that we lack: it is from a later release, or a framework
# has edited its source, as slime does to replay routing.
_KNOWN_NAMES = """
    HAVE_TE MoEAuxLossAutoScaler NotImplementedError Optional Tensor Tuple ValueError
    _BatchInvariantSigmoidTopK _apply_aux_loss _apply_expert_bias _apply_global_aux_loss
    _apply_seq_aux_loss _dense_route_indices_dtype _get_aux_loss_groups _get_metric_layer_number
    _hash_routing _maintain_float32_expert_bias _topk_routing_output
    _use_batch_invariant_sigmoid_topk append apply apply_biased_logits apply_input_jitter
    apply_random_logits apply_router_token_dropping apply_z_loss arange
    are_deterministic_algorithms_enabled attach_and_log_load_balancing_loss aux_loss bool
    build_router_diagnostics calculate_per_token_loss clamp clamp_ clone
    compute_normalized_router_scores compute_routing_scores_for_aux_loss config context
    contiguous cp_group detach deterministic deterministic_mode device dim dtype empty
    enable_expert_bias expand expert_bias float float32 floor functional fused_atomic
    fused_compute_score_for_moe_aux_loss fused_moe_aux_loss fused_topk_with_score_function
    fused_topk_with_score_function_supports_qb
    fused_topk_with_score_function_supports_topk_indices ga_steps gather gating
    get_aux_loss_coeff get_moe_metrics_tracker get_replay_topk
    get_tokens_per_expert_and_token_count global_aux_loss global_load_balancing_loss
    global_tokens_per_expert group_limited_topk group_topk index_add_ index_put_ indices int
    int32 int64 is_aux_loss_enabled is_batch_invariant_mode_enabled is_grad_enabled
    is_hash_layer is_mtp_layer is_observing_tensor is_te_min_version isinstance join
    layer_number load_balancing_loss local_tokens_per_expert logsumexp long loss_reduce_groups
    masked_fill max mean metric_avg_group metric_needs_dp_avg metric_pre_reduce_groups
    metric_reduce_group moe_expert_capacity_factor moe_num_hash_layers
    moe_pad_expert_input_to_capacity moe_router_aux_loss_fusion moe_router_force_biased
    moe_router_force_load_balancing moe_router_fusion moe_router_group_topk
    moe_router_num_groups moe_router_pre_softmax moe_router_topk_scaling_factor
    moe_token_drop_policy moe_virtual_expert_load_balance moe_z_loss_coeff mtp_num_layers
    mtp_use_repeated_layer nn no_grad nullcontext num_groups num_layers num_moe_experts
    observe_tensor ones_like qb_beta quantile_balancing record
    reduce_from_tensor_model_parallel_region requires_grad reshape return router_diagnostics
    router_logits router_replay router_scores routing routing_type save_to_aux_losses_tracker
    scatter scatter_ scatter_add_ score_function scores seq_aux_loss seq_load_balancing_loss
    sequence_parallel shape sigmoid sigmoid_topk_routing sinkhorn sinkhorn_load_balancing size
    softmax softplus sqrt sqrtsoftplus square sum switch_load_balancing_loss_func
    te_supports_deterministic_moe_aux_loss tensor to topk topk_indices
    topk_routing_with_score_function torch tp_cp_group tp_dp_cp_group tp_group training tuple
    type_as unbind unsqueeze update values view z_loss z_loss_func zeros_like"""


def why_users_code_decides(router: Any) -> str | None:
    if swift.is_plain_router(router):  # it calls Megatron's `routing`, but counts the load itself
        holder, but, reason = type(router).__base__, (*_LOGGING, "_apply_expert_bias"), None
    else:
        holder, but, reason = router, _LOGGING, bypass.why_other_class(router, ("TopKRouter",))
    return (
        reason
        or bypass.why_output_hooked(router)
        or bypass.why_not(holder, "__call__", "forward", deep=False)
        or bypass.why_not(holder, "routing", but=but)
    )


def why_stock(router: Any) -> str | None:
    if reason := why_users_code_decides(router):
        return reason
    megatron, utils = vars(sys.modules[ROUTER]), vars(sys.modules[UTILS])
    methods = list(map(vars(megatron["TopKRouter"]).get, _METHODS))
    if type(router).__module__ == swift.ROUTER:
        methods[-1] = methods[0]  # that count is its own
    functions = (megatron.get(name) or utils.get(name) for name in _FUNCTIONS)
    return _why_unknown(*methods, *functions)


def why_stock_for_call(router: Any, logits: Tensor, padding_mask: Tensor | None) -> str | None:
    """Asked after the router's pre-hooks have run."""
    if reason := why_unsupported(logits, router.expert_bias) or _why_options(router):
        return reason
    if logits.dim() != 3 or not logits.numel():
        return "the input is empty, or is not [sequence, batch, hidden]"
    if padding_mask is not None and (
        padding_mask.dtype != torch.bool
        or padding_mask.numel() != logits.size(0) * logits.size(1)
        or padding_mask.device != logits.device
    ):
        return "the padding mask is not one bool for each token, on their device"
    on_scores = router.score_function != "softmax" or router.config.moe_router_pre_softmax
    if on_scores and logits.dtype != torch.float32 and _rounds_scores():
        return "this Megatron rounds scores to 16 bits; moe_router_dtype='fp32' avoids that"
    observed = vars(sys.modules[ROUTER]).get("is_observing_tensor")
    return "an observer reads its scores" if observed and observed("router_diagnostics") else None


def _why_options(router: Any) -> str | None:
    config = router.config
    if router.routing_type in ("sinkhorn", "quantile_balancing"):
        return f"it balances by {router.routing_type}"
    if router.score_function not in ("softmax", "sigmoid", "sqrtsoftplus"):
        return f"its scores are {router.score_function}"
    if router.router_replay is not None:
        return "it records or replays its choices"
    if getattr(router, "is_hash_layer", False):
        return "it routes by a hash of the token"
    if config.moe_expert_capacity_factor is not None:
        return "it drops tokens"
    if is_batch_invariant():
        return "batch-invariant mode is on"
    experts = candidates = config.num_moe_experts
    if config.moe_router_group_topk:
        candidates = experts // config.moe_router_num_groups * config.moe_router_group_topk
    if not 0 < router.topk <= candidates:
        return f"it takes {router.topk} of {candidates} experts"
    return f"it has more than {MOST_EXPERTS} experts" if experts > MOST_EXPERTS else None


@functools.lru_cache(maxsize=8)
def _why_unknown(*functions: Any) -> str | None:
    for name, function in zip(_METHODS + _FUNCTIONS, functions, strict=True):
        if function is None and name in _FUNCTIONS:  # some came with later releases
            continue
        if unknown := _names(inspect.unwrap(function).__code__).difference(_KNOWN_NAMES.split()):
            return f"{name} uses {', '.join(sorted(unknown))}, which we do not know"
    return None


def _names(code: CodeType) -> set[str]:
    texts = (text for text in code.co_consts if isinstance(text, str) and text.isidentifier())
    inner = (_names(each) for each in code.co_consts if isinstance(each, CodeType))
    return {*code.co_names, *texts}.union(*inner)


@functools.cache
def _rounds_scores() -> bool:
    """Older releases round to the logits' type before they choose, which makes many ties."""
    # Both sigmoids round to 1, and then the small bias decides.
    logits, bias = torch.tensor([[7.0, 8.0], [1e-5, 0.0]], device="cpu")
    _, routing_map = sys.modules[UTILS].topk_routing_with_score_function(
        logits.bfloat16()[None], 1, score_function="sigmoid", expert_bias=bias
    )
    return bool(routing_map[0, 0])
