"""A small real GPTModel."""

import torch
from megatron.core.models.gpt import GPTModel

from tests_extend.harness.machine import DEVICE
from tests_extend.support.gpt import running_sizes, tiny_config, tiny_gpt

VOCAB_SIZE = 96


def small_gpt(model_class=GPTModel, parallel_output=True, tied=False, rope=False, **config_options):
    """Its weights do not depend on the tensor-parallel size."""
    torch.manual_seed(0)
    config = tiny_config(init_method_std=0.3, **running_sizes("tensor_model"), **config_options)
    return tiny_gpt(
        config,
        VOCAB_SIZE,
        8,
        one_layer_spec=True,
        model_class=model_class,
        parallel_output=parallel_output,
        share_embeddings_and_output_weights=tied,
        position_embedding_type="rope" if rope else "learned_absolute",
    )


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
