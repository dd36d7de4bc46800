"""The one builder of a tiny GPT. It does not import mega_adapt, so that a stock job can use it."""

import torch
from megatron.core import parallel_state
from megatron.core.models.gpt import GPTModel, gpt_layer_specs
from megatron.core.transformer import MLATransformerConfig, TransformerConfig

LLAMA = {
    "normalization": "RMSNorm",
    "gated_linear_unit": True,
    "activation_func": torch.nn.functional.silu,
    "add_bias_linear": False,
}
FUSED = {"bias_activation_fusion": True, "bias_dropout_fusion": True}
UNFUSED = dict.fromkeys(FUSED, False)


def tiny_config(**options):
    """It has no dropout, and weights that do not depend on the tensor-parallel size."""
    usual = {"num_layers": 1, "hidden_size": 16, "num_attention_heads": 2}
    usual |= {"hidden_dropout": 0.0, "attention_dropout": 0.0, "use_cpu_initialization": True}
    kind = MLATransformerConfig if options.get("multi_latent_attention") else TransformerConfig
    return kind(**usual | options)


def running_sizes(*kinds):
    """A config's options for Megatron's current groups, of kinds such as "tensor_model"."""
    return {
        f"{kind}_parallel_size": getattr(parallel_state, f"get_{kind}_parallel_world_size")()
        for kind in kinds
    }


def tiny_gpt(
    config,
    vocab_size,
    length,
    te_spec=False,
    *,
    one_layer_spec=False,
    edit_layer=lambda layer_spec: None,
    model_class=GPTModel,
    vp_stage=None,
    **options,
):
    """This rank's chunk, on the GPU if there is one. With `one_layer_spec`, the block is not given
    a spec of its own, and so chooses its final norm.
    """
    kind = config, te_spec, config.normalization
    last = gpt_layer_specs.get_gpt_decoder_layer_specs(*kind)[-1]
    spec = (
        last
        if one_layer_spec
        else gpt_layer_specs.get_gpt_decoder_block_spec(*kind, vp_stage=vp_stage)
    )
    for layer in last, *getattr(spec, "layer_specs", ()):
        edit_layer(layer)
    if config.mtp_num_layers:
        mtp = gpt_layer_specs.get_gpt_mtp_block_spec(config, last, te_spec, vp_stage=vp_stage)
        options["mtp_block_spec"] = mtp
    place = {"ignore_virtual": False, "vp_stage": vp_stage}
    options = {
        "pre_process": parallel_state.is_pipeline_first_stage(**place),
        "post_process": parallel_state.is_pipeline_last_stage(**place),
        "position_embedding_type": "rope",
    } | options
    return model_class(config, spec, vocab_size, length, vp_stage=vp_stage, **options).cuda()
