"""The `pipeline_layers` feature: any split of the layers over a pipeline, and no-op layers.

Each patch passes the call on untouched unless one of our two options is set.
"""

from typing import Any

from ..._engine.patch import Feature, Patch, lazy_wrappers

_CONFIG = ("megatron.core.transformer.transformer_config",)
_BLOCK = ("megatron.core.transformer.transformer_block",)
_HYBRID = ("megatron.core.models.hybrid.hybrid_block", "megatron.core.ssm.mamba_block")
_ARGUMENTS = ("megatron.training.arguments",)
_STAGE = ("config", "vp_stage", "pp_rank")

_wrapper = lazy_wrappers(__name__)


def _watching(name: str, homes: tuple[str, ...], file: str, wrapper: str, **options: Any) -> Patch:
    return Patch(name, homes, _wrapper(file, wrapper), watches=True, **options)


PIPELINE_LAYERS = Feature(
    "pipeline_layers",
    patches=(
        _watching("TransformerConfig", _CONFIG, "keywords", "taking_our_keywords"),
        _watching(
            "TransformerConfig.__post_init__",
            _CONFIG,
            "config",
            "translating",
            reads=("pipeline_model_parallel_layout",),
        ),
        _watching(
            "TransformerBlock._build_layers",
            _BLOCK,
            "block",
            "with_noop_layers",
            needs=("self",),
            reads=("layers", "submodules"),
        ),
        _watching("get_num_layers_to_build", _BLOCK, "block", "count_on_any_rank", needs=_STAGE),
        _watching(
            "get_transformer_layer_offset",
            ("megatron.core.transformer.transformer_layer",),
            "block",
            "offset_on_any_rank",
            needs=_STAGE,
        ),
        _watching(
            "get_gpt_mtp_block_spec",
            ("megatron.core.models.gpt.gpt_layer_specs",),
            "mtp",
            "after_an_empty_chunk",
        ),
        _watching(
            "mtp_block_spec",
            ("megatron.training.models.gpt",),
            "mtp",
            "after_an_empty_chunk_in_builder",
            optional=True,
        ),
        *(
            _watching(f"{stack}.__init__", _HYBRID, "block", "refusing_hybrids", optional=True)
            for stack in ("HybridStack", "MambaStack")
        ),
        # The 0.16 wheel has no megatron.training.
        Patch("add_megatron_arguments", _ARGUMENTS, _wrapper("arguments", "adding"), optional=True),
        _watching("validate_args", _ARGUMENTS, "arguments", "translating", optional=True),
        _watching(
            "core_transformer_config_from_args",
            ("megatron.training.argument_utils", *_ARGUMENTS),
            "arguments",
            "passing_on",
            optional=True,
        ),
        _watching(
            "load_args_from_checkpoint",
            ("megatron.training.checkpointing",),
            "arguments",
            "restoring_noop_layers",
            optional=True,
        ),
    ),
)
