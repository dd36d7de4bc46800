"""A small real GPTModel."""

import torch
from megatron.core import parallel_state
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import (
    get_gpt_layer_local_spec,
    get_gpt_mtp_block_spec,
)
from megatron.core.transformer import TransformerConfig

from tests_extend.machine import DEVICE

VOCAB_SIZE = 96


def small_gpt(model_class=GPTModel, parallel_output=True, tied=False, **config_options):
    """Its weights do not depend on the tensor-parallel size."""
    torch.manual_seed(0)
    config = TransformerConfig(
        num_layers=1,
        hidden_size=16,
        num_attention_heads=2,
        tensor_model_parallel_size=parallel_state.get_tensor_model_parallel_world_size(),
        use_cpu_initialization=True,
        init_method_std=0.3,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        **config_options,
    )
    layer = get_gpt_layer_local_spec(qk_layernorm=config.qk_layernorm)
    mtp = get_gpt_mtp_block_spec(config, layer, False) if config.mtp_num_layers else None
    model = model_class(
        config,
        layer,
        VOCAB_SIZE,
        8,
        parallel_output=parallel_output,
        share_embeddings_and_output_weights=tied,
        mtp_block_spec=mtp,
    )
    return model.to(DEVICE)


def batch():
    """Keywords for the model's forward, without the labels; and the labels."""
    tokens = torch.randint(VOCAB_SIZE, (3, 9), generator=torch.Generator().manual_seed(1))
    inputs = {
        "input_ids": tokens[:, :-1],
        "position_ids": torch.arange(8).expand(3, 8),
        "attention_mask": torch.ones(1, 1, 8, 8, dtype=torch.bool).triu(1),
    }
    return {name: value.to(DEVICE) for name, value in inputs.items()}, tokens[:, 1:].to(DEVICE)


def loss_and_gradients(model):
    inputs, labels = batch()
    model.zero_grad()
    loss = model(**inputs, labels=labels)
    loss.backward(torch.linspace(0, 1, loss.numel(), device=DEVICE).view_as(loss))
    return loss.detach(), {name: p.grad.clone() for name, p in model.named_parameters()}
