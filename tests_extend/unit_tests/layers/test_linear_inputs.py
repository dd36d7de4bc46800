"""A linear layer drops its input only where none of the user's code can have changed it."""

import functools
import sys

import pytest
import torch
from mega_adapt.patches._megatron.overrides import overriding
from megatron.core import tensor_parallel
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from torch.nn.modules import module as every_module

from tests_extend.commons import initialize_model_parallel, status_of
from tests_extend.support.gpt import UNFUSED
from tests_extend.support.layers import (
    BATCH,
    FFN,
    LENGTH,
    check,
    kept_for_backward,
    logits_of,
    model_of,
)
from tests_extend.unit_tests.common import DistributedTest

MLP_HALF = "TransformerLayer._forward_mlp"


def clamped(x):
    x.data.clamp_(-0.1, 0.1)  # which autograd cannot see
    return x


def before(module, inputs):
    clamped(inputs[0])


def after(module, inputs, output):
    clamped(output)


def clamping_its_input(function):
    return functools.wraps(function)(lambda x, *a, **k: function(clamped(x), *a, **k))


def clamping_its_output(function):
    return lambda x: clamped(function(x))


def wrap(owner, name, wrapper):
    return overriding(owner, **{name: wrapper(getattr(owner, name))})


def on_every_module(layer):
    def hook(module, inputs):
        if module is layer.mlp.linear_fc2:
            clamped(inputs[0])

    return every_module.register_module_forward_pre_hook(hook)


# Each gives a context, in which the change holds.
CHANGES = {
    "fc2": lambda layer: layer.mlp.linear_fc2.register_forward_pre_hook(before),
    "fc1": lambda layer: layer.mlp.linear_fc1.register_forward_pre_hook(before),
    "mlp": lambda layer: layer.mlp.register_forward_pre_hook(before),
    "attention": lambda layer: layer.self_attention.register_forward_pre_hook(before),
    "norm": lambda layer: layer.input_layernorm.register_forward_hook(after),
    "every module": on_every_module,
    "fc2's forward": lambda layer: wrap(layer.mlp.linear_fc2, "forward", clamping_its_input),
    "norm's forward": lambda layer: wrap(layer.input_layernorm, "forward", clamping_its_output),
    "mapping": lambda _: wrap(
        tensor_parallel.layers, "copy_to_tensor_model_parallel_region", clamping_its_input
    ),
}


def penalize(model):
    weight = model.embedding.word_embeddings.weight
    torch.autograd.grad(logits_of(model).square().sum(), weight, create_graph=True)


class TestOneRank(DistributedTest):
    world_size = 1

    def test_an_edit_through_data_gets_stocks_gradient(self):
        initialize_model_parallel()
        for case, change in CHANGES.items():
            model = model_of(**UNFUSED)
            with change(model.decoder.layers[1]):
                check(model, case)
        assert "runs its own code: RowParallelLinear has hooks" in status_of(MLP_HALF).reason

    def test_a_router_may_edit_the_shared_experts_input(self):
        initialize_model_parallel()
        moe = {"num_moe_experts": 2, "moe_shared_expert_intermediate_size": FFN}
        for overlap in False, True:
            shared = {"moe_shared_expert_overlap": overlap, "moe_token_dispatcher_type": "alltoall"}
            model = model_of(**UNFUSED, **moe, **shared)
            model.decoder.layers[1].mlp.router.register_forward_pre_hook(before)
            check(model, f"overlap: {overlap}")

    @pytest.mark.parametrize("te_spec", [False, True])
    def test_a_hook_costs_one_input_and_ddps_hooks_cost_none(self, te_spec):
        initialize_model_parallel()
        model = model_of(te_spec)
        plain = kept_for_backward(logits_of(model))
        options = {"use_distributed_optimizer": True, "overlap_param_gather": True}
        DistributedDataParallel(model.config, DistributedDataParallelConfig(**options), model)
        assert model.decoder._forward_pre_hooks
        assert kept_for_backward(logits_of(model)) == plain
        assert status_of(MLP_HALF).reason == ""
        model.decoder.layers[1].mlp.linear_fc2.register_forward_pre_hook(lambda *_: None)
        assert kept_for_backward(logits_of(model)) - plain == 4 * BATCH * LENGTH * FFN

    def test_a_patched_helper_of_the_layers_backward_is_called(self):
        initialize_model_parallel()
        layers, name = (
            sys.modules[tensor_parallel.layers.__name__],
            "prepare_input_tensors_for_wgrad_compute",
        )
        doubling = lambda stock: lambda gradient, x: stock(gradient, 2 * x)  # noqa: E731
        with wrap(layers, name, doubling):
            check(model_of(**UNFUSED), name)

    def test_a_second_derivative_is_refused_with_accumulation_fusion(self):
        initialize_model_parallel()
        model = model_of(**UNFUSED, gradient_accumulation_fusion=True)
        DistributedDataParallel(model.config, DistributedDataParallelConfig(), model)
        with pytest.raises(RuntimeError, match="Turn the fusion off"):
            penalize(model)


class TestTwoShards(DistributedTest):
    def test_a_second_derivative_is_refused(self):
        initialize_model_parallel(2)
        with pytest.raises(RuntimeError, match="tensor-parallel size of 1"):
            penalize(model_of(**UNFUSED))
