"""What trainers do to Transformer Engine's modules, inside a model whose fused paths are on."""

import dataclasses
from unittest import mock

import pytest
import torch
from megatron.core.extensions import transformer_engine as te
from megatron.core.transformer import TransformerConfig

from tests_extend.commons import status_of
from tests_extend.support.gpt import LLAMA
from tests_extend.support.spec_models import MOE, assert_alike, build, loss_and_gradients
from tests_extend.unit_tests.common import DistributedTest

pytestmark = pytest.mark.skipif(te.HAVE_TE, reason="it is installed")

SMALL = {"num_layers": 1, "hidden_size": 32, "num_attention_heads": 2, "init_method_std": 0.2}
SMALL |= {"hidden_dropout": 0.0, "attention_dropout": 0.0}


class Adapted(torch.nn.Module):
    """Adds `change` to a layer's weight, as a LoRA does."""

    def __init__(self, base, change):
        super().__init__()
        self.base, self.change = base, change
        base.return_layernorm_output = True

    def forward(self, x):
        (output, normed), bias = self.base(x)
        return output + normed @ self.change.T, bias


def rounded(weight):
    return weight + ((weight * 8).round() / 8 - weight).detach()


class TestOneRank(DistributedTest):
    world_size = 1

    def test_adapters_on_the_normed_layers_give_the_merged_models_gradients(self):
        adapted, merged = (build(TransformerConfig(**SMALL, **LLAMA)) for _ in range(2))
        for part, name in ("self_attention", "linear_qkv"), ("mlp", "linear_fc1"):
            holder, twin = (getattr(it.module.decoder.layers[0], part) for it in (adapted, merged))
            change = torch.randn_like(getattr(holder, name).weight) / 5
            setattr(holder, name, Adapted(getattr(holder, name), change))
            getattr(twin, name).weight.data += change
        loss, found = loss_and_gradients(adapted)
        assert status_of("_forward_mlp").ran
        expected = loss_and_gradients(merged)
        found = dict(zip(expected[1], found.values(), strict=True))
        assert_alike((loss, found), expected, 1e-5, "LoRA")

    def test_experts_whose_class_rounds_their_weights_train_on_the_rounded_ones(self):
        config = TransformerConfig(**SMALL, **LLAMA, **MOE, moe_grouped_gemm=True)
        model, twin = build(config), build(config)
        for weight in twin.module.decoder.layers[0].mlp.experts.parameters():
            weight.data.copy_(rounded(weight))
        expected = loss_and_gradients(twin)
        assert status_of("MoELayer.forward").ran

        own = te.TEGroupedLinear._get_weight_tensors
        with mock.patch.object(
            te.TEGroupedLinear, "_get_weight_tensors", lambda self: list(map(rounded, own(self)))
        ):
            assert_alike(loss_and_gradients(model), expected, 1e-5, "rounded")
        assert "_get_weight_tensors" in status_of("MoELayer.forward").reason

    def test_sequential_experts_with_biases_run_their_own_forward(self):
        config = TransformerConfig(**SMALL, **MOE, moe_grouped_gemm=False)
        expected = loss_and_gradients(build(dataclasses.replace(config, transformer_impl="local")))
        model = build(config)
        model.module.decoder.layers[0].mlp.experts.register_forward_hook(lambda *_: None)
        assert_alike(loss_and_gradients(model), expected, 1e-5, "sequential")
