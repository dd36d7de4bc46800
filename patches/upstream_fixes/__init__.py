"""The `upstream_fixes` feature: Megatron's own faults, in a file each.

A file says which releases need it, and goes when we support none of them. The feature swaps
nothing, so it stays on inside `stock()` and beside other libraries' patches.
"""

from collections.abc import Callable
from typing import Any

from ..._engine import Feature, Patch, deferred_imports
from .._megatron.homes import CHECKPOINTS, EXTENSION

with deferred_imports(__name__):  # they import torch
    from . import bucket_padding as _bucket_padding
    from . import compiled_rng as _compiled_rng
    from . import expert_gradients as _expert_gradients
    from . import frozen_checkpoints as _frozen_checkpoints
    from . import frozen_linear as _frozen_linear
    from . import latent_attention as _latent_attention
    from . import linear_second_derivative as _linear
    from . import mtp_positions as _mtp_positions
    from . import mtp_recomputation as _mtp_recomputation
    from . import narrow_norm as _narrow_norm
    from . import overlapped_adapter as _overlapped_adapter
    from . import packed_rotary as _packed_rotary
    from . import per_token_aux_losses as _aux_losses
    from . import pickled_adams as _pickled_adams
    from . import quick_geglu as _quick_geglu
    from . import router_second_derivative as _router
    from . import storage_sharing as _storage_sharing
    from . import strided_input as _strided_input
    from . import swiglu_second_derivative as _swiglu
    from . import te_linears as _te_linears
    from . import yarn as _yarn

_ABSORBED = ("megatron.core.transformer.experimental_attention_variant.absorbed_mla",)
_DISTRIBUTED = ("megatron.core.optimizer.distrib_optimizer",)
_GEGLU = ("megatron.core.fusions.fused_bias_geglu",)
_GPT = ("megatron.core.models.gpt.gpt_model",)
_LINEAR = ("megatron.core.tensor_parallel.layers",)
_MLA = ("megatron.core.transformer.multi_latent_attention",)
_MOE_LAYER = ("megatron.core.transformer.moe.moe_layer",)
_MOE_UTILS = ("megatron.core.transformer.moe.moe_utils",)
_MTP = ("megatron.core.transformer.multi_token_prediction",)
_RANDOM = ("megatron.core.tensor_parallel.random",)
_ROPE = ("megatron.core.models.common.embeddings.rope_utils",)
_ROUTER = ("megatron.core.transformer.moe.router",)
_SERIALIZATION = ("megatron.core.dist_checkpointing.serialization",)
_STRATEGY = ("megatron.core.dist_checkpointing.strategies.torch",)
_SHARED = ("megatron.core.transformer.moe.shared_experts",)
_SWIGLU = ("megatron.core.fusions.fused_swiglu_triton",)
_YARN = ("megatron.core.models.common.embeddings.yarn_rotary_pos_embedding",)
_GEMM = "LinearWithGradAccumulationAndAsyncCommunication"
_QKV = "get_query_key_value_tensors"

_FIXES: tuple[tuple[str, tuple[str, ...], Callable[..., Any]], ...] = (
    (f"MLASelfAttention.{_QKV}", _MLA, _latent_attention.summing_the_rotary_key),
    (f"AbsorbedMLASelfAttention.{_QKV}", _ABSORBED, _latent_attention.summing_the_rotary_key),
    ("MLASelfAttention.__init__", _MLA, _latent_attention.averaging_the_query_norm),
    ("FusedMLASelfAttention.__init__", _MLA, _latent_attention.averaging_the_query_norm),
    ("MoELayer.__init__", _MOE_LAYER, _expert_gradients.marking_the_experts),
    ("SharedExpertMLP.linear_fc2_forward", _SHARED, _overlapped_adapter.counted_once),
    ("TopKRouter.attach_and_log_load_balancing_loss", _ROUTER, _aux_losses.counting_every_rank),
    ("TopKRouter.apply_z_loss", _ROUTER, _aux_losses.counting_every_rank),
    ("RouterGatingLinearFunction.backward", _MOE_UTILS, _router.in_torch_when_recorded),
    (
        "TELayerNormColumnParallelLinear.forward",
        EXTENSION,
        _te_linears.with_the_norms_gradient_too,
    ),
    ("TELinear.forward", EXTENSION, _te_linears.with_the_bias_gradient),
    ("TEGroupedLinear.forward", EXTENSION, _te_linears.with_the_bias_gradient),
    ("checkpoint", CHECKPOINTS, _frozen_checkpoints.of_megatron),
    ("te_checkpoint", EXTENSION, _frozen_checkpoints.of_te),
    ("CheckpointWithoutOutput.checkpoint", CHECKPOINTS, _frozen_checkpoints.without_output),
    (
        "DistributedOptimizer.sharded_param_state_fully_reshardable",
        _DISTRIBUTED,
        _bucket_padding.put_back,
    ),
    ("local_multi_tensor_l2_norm", ("megatron.core.utils",), _narrow_norm.in_fp32),
    ("load_common_state_dict", _SERIALIZATION, _pickled_adams.as_torchs),
    ("MCoreLoadPlanner.load_bytes", _STRATEGY, _pickled_adams.as_torchs),
    ("GPTModel.__init__", _GPT, _mtp_positions.refusing_two_tables),
    (
        "MultiTokenPredictionLayer._checkpointed_forward",
        _MTP,
        _mtp_recomputation.without_an_absent_mask,
    ),
    ("YarnRotaryEmbedding.__init__", _YARN, _yarn.with_rotary_percent),
    ("apply_rotary_pos_emb", _ROPE, _packed_rotary.with_the_right_angles),
    ("GPTModel._preprocess", _GPT, _packed_rotary.keeping_every_angle),
    ("weighted_bias_quick_geglu_impl", _GEGLU, _quick_geglu.clamping_after_the_bias),
    ("_set_cuda_rng_state", _RANDOM, _compiled_rng.never_compiled),
    ("_get_share_storage", CHECKPOINTS, _storage_sharing.without_a_compiler),
    ("TritonSwiGLUFunction.backward", _SWIGLU, _swiglu.refusing_a_graph),
    ("TritonWeightedSwiGLUFunction.backward", _SWIGLU, _swiglu.refusing_a_graph),
    (f"{_GEMM}.forward", _LINEAR, _strided_input.made_contiguous),
    (f"{_GEMM}.backward", _LINEAR, _linear.refusing_a_graph),
    ("LinearWithFrozenWeight.forward", _LINEAR, _frozen_linear.as_one_gemm),
    ("LinearWithFrozenWeight.backward", _LINEAR, _frozen_linear.with_the_bias_gradient),
)

UPSTREAM_FIXES = Feature(
    "upstream_fixes", patches=tuple(Patch(*row, mode="watch", optional=True) for row in _FIXES)
)
