"""What a script written for Transformer Engine needs where that is not installed.

Megatron then holds mocks, or nothing, in place of Transformer Engine's modules. Ours go there, so
Megatron's own specs build them. `HAVE_TE` stays false, and no other library finds a package.
These patches are part of the feature `layers`.
"""

from collections.abc import Callable
from typing import Any

from ..._engine import Patch, deferred_imports
from .._megatron.homes import EXTENSION

with deferred_imports(__name__):  # they import torch
    from . import checkpoints as _checkpoints
    from . import flags as _flags
    from . import graphs as _graphs
    from . import norms as _norms
    from . import repairs as _repairs
    from . import specs as _specs
    from . import training_loop as _training_loop

_PROVIDER = ("megatron.core.extensions.transformer_engine_spec_provider",)
_GPT_SPECS = ("megatron.core.models.gpt.gpt_layer_specs",)
_ATTENTION = ("megatron.core.transformer.attention",)
_MLA = ("megatron.core.transformer.multi_latent_attention",)
_MTP = ("megatron.core.transformer.multi_token_prediction",)
_BLOCK = ("megatron.core.transformer.transformer_block",)
_CONFIG = ("megatron.core.transformer.transformer_config",)
_MOE_LAYER = ("megatron.core.transformer.moe.moe_layer",)
_MOE_UTILS = ("megatron.core.transformer.moe.moe_utils",)
_TORCH_NORM = ("megatron.core.ops.norm.torch_norm", "megatron.core.transformer.torch_norm")
_RANDOM = ("megatron.core.tensor_parallel.random",)
_INFERENCE = ("megatron.core.tensor_parallel.inference_layers",)
_OPTIMIZER_CONFIG = ("megatron.core.optimizer.optimizer_config",)
_CHECKPOINTS = ("megatron.core.dist_checkpointing.serialization",)
_ABSORBED = ("megatron.core.transformer.experimental_attention_variant.absorbed_mla",)
_SAVING_INPUTS = _ATTENTION, _MLA, _ABSORBED  # under fp8

_MODULES = (
    "TELinear",
    "TEColumnParallelLinear",
    "TELayerNormColumnParallelLinear",
    "TERowParallelLinear",
    "TEGroupedLinear",
    "TEColumnParallelGroupedLinear",
    "TERowParallelGroupedLinear",
    "TEDotProductAttention",
)

_Row = tuple[str, tuple[str, ...], Callable[..., Any]]  # a name, its homes and its wrapper

_ADDED: tuple[_Row, ...] = (
    *((name, EXTENSION, _specs.our_module) for name in _MODULES),
    # These modules import the names only if they find Transformer Engine.
    *((name, _MLA, _specs.from_extension) for name in _MODULES[:3]),
    *(("set_save_original_input", home, _specs.from_extension) for home in _SAVING_INPUTS),
    ("TEActivationOp", _PROVIDER, _specs.our_activation),
    ("TEFusedMLP", _GPT_SPECS, _specs.our_fused_mlp),
    ("TENorm", _ATTENTION, _specs.from_extension),
    ("TENorm", _GPT_SPECS, _specs.from_extension),
    ("TESpecProvider", _GPT_SPECS, _specs.provider),
    ("TESpecProvider", _MTP, _specs.provider),
    ("QuantizedTensor", _MLA, _repairs.class_of_no_tensor),
    ("te_general_gemm", _MOE_UTILS, _repairs.nothing),
)

_WRAPPED: tuple[_Row, ...] = (
    ("TENorm.__new__", EXTENSION, _specs.our_norm),
    ("TESpecProvider.layer_norm", _PROVIDER, _specs.as_with_a_recent_te),
    ("TESpecProvider.grouped_mlp_modules", _PROVIDER, _specs.as_with_a_recent_te),
    ("TESpecProvider.mlp_module", _PROVIDER, _specs.choosing_our_fused_mlp),
    ("_get_block_submodules", _BLOCK, _specs.with_our_final_norm),
    ("MoELayer.__init__", _MOE_LAYER, _specs.with_latent_projections),
    ("is_inference_column_parallel_linear", _INFERENCE, _repairs.never_an_inference_layer),
    ("CheckpointWithoutOutput.__init__", _RANDOM, _repairs.without_fp8),
    ("model_parallel_cuda_manual_seed", _RANDOM, _graphs.with_a_graphable_tracker),
    ("_linear_forward", ("megatron.core.tensor_parallel.layers",), _repairs.with_fp32_outputs),
    ("get_te_version", ("megatron.core.utils",), _repairs.comparable_version),
    ("TransformerConfig.__post_init__", _CONFIG, _flags.serving),
    ("OptimizerConfig.__post_init__", _OPTIMIZER_CONFIG, _flags.refusing),
    ("OptimizerConfig.validate", _OPTIMIZER_CONFIG, _flags.refusing),
    ("validate_args", ("megatron.training.arguments",), _flags.validating_arguments),
    ("_initialize_tp_communicators", ("megatron.training.initialize",), _training_loop.no_overlap),
    ("compile_helpers", ("megatron.core.datasets.utils",), _training_loop.unless_built),
    ("load", _CHECKPOINTS, _checkpoints.from_either_spec),
    ("SafeDCPUnpickler.find_class", ("megatron.core.safe_globals",), _checkpoints.on_any_python),
)

PATCHES = (
    *(Patch(*row, "add", optional=True, apart=True) for row in _ADDED),
    *(Patch(*row, "watch", optional=True, apart=True) for row in _WRAPPED),
    Patch("WrappedTorchNorm.__new__", _TORCH_NORM, _norms.for_local_spec, apart=True),
)
