"""The `pipeline_layers` feature: any split of the layers over a pipeline, and no-op layers.

Each patch passes the call on untouched unless one of our two options is set.
"""

from ..._engine import Feature, Patch, deferred_imports

with deferred_imports(__name__):  # they import torch
    from . import arguments as _arguments
    from . import block as _block
    from . import config as _config
    from . import keywords as _keywords
    from . import mtp as _mtp

_CONFIG = ("megatron.core.transformer.transformer_config",)
_BLOCK = ("megatron.core.transformer.transformer_block",)
_HYBRID = ("megatron.core.models.hybrid.hybrid_block", "megatron.core.ssm.mamba_block")
_ARGUMENTS = ("megatron.training.arguments",)
_STAGE = ("config", "vp_stage", "pp_rank")


PIPELINE_LAYERS = Feature(
    "pipeline_layers",
    patches=(
        Patch("TransformerConfig", _CONFIG, _keywords.taking_our_keywords, mode="watch"),
        Patch(
            "TransformerConfig.__post_init__",
            _CONFIG,
            _config.translating,
            mode="watch",
            reads=("pipeline_model_parallel_layout",),
        ),
        Patch(
            "TransformerBlock._build_layers",
            _BLOCK,
            _block.with_noop_layers,
            mode="watch",
            needs=("self",),
            reads=("layers", "submodules"),
        ),
        Patch(
            "get_num_layers_to_build", _BLOCK, _block.count_on_any_rank, mode="watch", needs=_STAGE
        ),
        Patch(
            "get_transformer_layer_offset",
            ("megatron.core.transformer.transformer_layer",),
            _block.offset_on_any_rank,
            mode="watch",
            needs=_STAGE,
        ),
        Patch(
            "get_gpt_mtp_block_spec",
            ("megatron.core.models.gpt.gpt_layer_specs",),
            _mtp.after_an_empty_chunk,
            mode="watch",
        ),
        Patch(
            "mtp_block_spec",
            ("megatron.training.models.gpt",),
            _mtp.after_an_empty_chunk_in_builder,
            mode="watch",
            optional=True,
        ),
        *(
            Patch(
                f"{stack}.__init__", _HYBRID, _block.refusing_hybrids, mode="watch", optional=True
            )
            for stack in ("HybridStack", "MambaStack")
        ),
        # The 0.16 wheel has no megatron.training.
        Patch("add_megatron_arguments", _ARGUMENTS, _arguments.adding, optional=True),
        Patch("validate_args", _ARGUMENTS, _arguments.translating, mode="watch", optional=True),
        Patch(
            "core_transformer_config_from_args",
            ("megatron.training.argument_utils", *_ARGUMENTS),
            _arguments.passing_on,
            mode="watch",
            optional=True,
        ),
        Patch(
            "load_args_from_checkpoint",
            ("megatron.training.checkpointing",),
            _arguments.restoring_noop_layers,
            mode="watch",
            optional=True,
        ),
    ),
)
