"""Trains a small GPT under any split, from weights that depend on nothing but their names."""

import re
import zlib

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.distributed import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    finalize_model_grads,
)
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.transformer import TransformerConfig

from tests_extend.commons import initialize_model_parallel
from tests_extend.harness.machine import DEVICE
from tests_extend.support.gpt import tiny_gpt
from tests_extend.support.models import VOCAB_SIZE

LENGTH, MICROBATCHES = 8, 4


def small_config(num_layers, tp=1, pp=1, **options):
    defaults = {
        "hidden_size": 16,
        "num_attention_heads": 2,
        "hidden_dropout": 0.0,
        "attention_dropout": 0.0,
        "add_bias_linear": False,
        "pipeline_dtype": torch.float32,
        "deallocate_pipeline_outputs": True,
    }
    return TransformerConfig(
        num_layers=num_layers,
        tensor_model_parallel_size=tp,
        pipeline_model_parallel_size=pp,
        **defaults | options,
    )


class Pipeline:
    """This rank's chunks. No-op layers are left out of the numbers in its parameters' names."""

    def __init__(self, config, tied=False, seed=0, **bucket_options):
        chunks = config.virtual_pipeline_model_parallel_size
        initialize_model_parallel(
            config.tensor_model_parallel_size, config.pipeline_model_parallel_size, chunks
        )
        config.finalize_model_grads_func = finalize_model_grads
        self.config, self.tied = config, tied
        self.models = [self._chunk(stage) for stage in (range(chunks) if chunks else [None])]
        for name, parameter in self.parameters():
            shard = parallel_state.get_tensor_model_parallel_rank() * is_sharded(name, parameter)
            generator = torch.Generator().manual_seed(zlib.crc32(f"{name}{shard}{seed}".encode()))
            values = 0.2 * torch.randn(parameter.shape, generator=generator)
            parameter.data.copy_(values + ("norm.weight" in name))
        buckets = DistributedDataParallelConfig(check_for_nan_in_grad=True, **bucket_options)
        self.wrapped = [DistributedDataParallel(config, buckets, model) for model in self.models]

    def _chunk(self, stage):
        options = {"one_layer_spec": not self.config.num_moe_experts, "vp_stage": stage}
        tied = {"share_embeddings_and_output_weights": self.tied}
        return tiny_gpt(self.config, VOCAB_SIZE, LENGTH, **options, **tied)

    def layer_numbers(self):
        """Those of every layer with parameters, by rank and chunk."""
        mine = [
            [layer.layer_number for layer in model.decoder.layers if list(layer.parameters())]
            for model in self.models
        ]
        return gathered(mine, parallel_state.get_pipeline_model_parallel_group())

    def parameters(self):
        skipped = self.config.noop_layers or ()
        for model in self.models:
            for name, parameter in model.named_parameters():
                if found := re.fullmatch(r"decoder\.layers\.(\d+)\.(.*)", name):
                    index = model.decoder.layers[int(found[1])].layer_number - 1
                    name = f"layer {index - sum(other < index for other in skipped)} {found[2]}"
                elif self.tied and name == "output_layer.weight":
                    if parameter is not model.shared_embedding_or_output_weight():
                        continue  # beside MTP's copy of the embedding, Megatron leaves it unused
                    name = "embedding.word_embeddings.weight"
                yield name, parameter

    def step(self, seed):
        """One step of SGD. Returns the losses, and (name, gradient) from every stage."""
        generator = torch.Generator().manual_seed(seed)
        rows = torch.randint(VOCAB_SIZE, (MICROBATCHES, 2, LENGTH + 1), generator=generator)
        for chunk in self.wrapped:
            chunk.zero_grad_buffer()
        losses = get_forward_backward_func()(
            forward_step_func=_forward,
            data_iterator=[iter(rows.to(DEVICE)) for _ in self.wrapped],
            model=self.wrapped,
            num_microbatches=MICROBATCHES,
            seq_length=LENGTH,
            micro_batch_size=2,
        )
        gradients = []
        for name, parameter in self.parameters():
            parameter.data -= 0.1 * parameter.main_grad
            gradients.append((name, parameter.main_grad.cpu().clone().numpy()))
        # As arrays: on newer torch, Megatron's safe loader refuses to unpickle a tensor.
        stages = gathered((losses, gradients), parallel_state.get_pipeline_model_parallel_group())
        everyones = [(name, torch.tensor(array)) for _, pairs in stages for name, array in pairs]
        return torch.tensor(stages[-1][0]), everyones


def is_sharded(name, parameter):
    return getattr(parameter, "tensor_model_parallel", False) or "experts" in name


def gathered(value, group):
    values = [None] * group.size()
    dist.all_gather_object(values, value, group)
    return values


def _forward(data, model):
    rows = next(data)
    mask = torch.ones(1, 1, LENGTH, LENGTH, dtype=torch.bool, device=DEVICE).triu(1)
    positions = torch.arange(LENGTH, device=DEVICE).expand(2, -1)
    output = model(rows[:, :-1], positions, mask, labels=rows[:, 1:])
    return output, lambda losses: (losses.mean(), losses.mean().item())


def assert_same_steps(found, expected):
    for (losses, gradients), (true_losses, true_gradients) in zip(found, expected, strict=True):
        torch.testing.assert_close(losses, true_losses)
        truth = dict(true_gradients)
        assert {name for name, _ in gradients} == truth.keys()
        for name, gradient in gradients:
            torch.testing.assert_close(
                gradient, truth[name], msg=lambda text, n=name: f"{n}: {text}"
            )
