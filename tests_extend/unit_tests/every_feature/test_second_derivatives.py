"""A penalty on a whole model's gradients, through every operation of ours that a layer has."""

import importlib.util

import mega_adapt
import pytest
import torch

from tests_extend.commons import initialize_model_parallel, status_of
from tests_extend.harness.machine import ON_GPU
from tests_extend.support.layers import assert_same, logits_of, model_of
from tests_extend.unit_tests.common import DistributedTest

MODELS = {
    "dense": {"qk_layernorm": True},
    "moe": {"num_moe_experts": 4, "moe_shared_expert_intermediate_size": 16},
}


def of_the_penalty(model):
    names, weights = zip(*model.named_parameters(), strict=True)
    slopes = torch.autograd.grad(logits_of(model).sin().sum(), weights, create_graph=True)
    penalty = sum(each.square().sum() for each in slopes)
    return dict(zip(names, torch.autograd.grad(penalty, weights), strict=True))


class TestWholeModel(DistributedTest):
    world_size = 1

    @pytest.mark.parametrize("name", MODELS)
    def test_a_penalty_on_the_weights_gradients_has_stocks_value(self, name):
        initialize_model_parallel()
        model = model_of(**MODELS[name])
        found = of_the_penalty(model)
        assert status_of("DotProductAttention.forward").ran
        assert status_of("MoELayer.forward").ran == (name == "moe")
        if ON_GPU and importlib.util.find_spec("megatron.core.fusions.fused_swiglu_triton"):
            with mega_adapt.stock(), pytest.raises(RuntimeError, match="fused SwiGLU"):
                of_the_penalty(model)
        # Neither Megatron's fused activation nor compiled code has a second derivative.
        for module in model.modules():  # the experts hold copies of the config
            getattr(module, "config", model.config).bias_activation_fusion = False
        with mega_adapt.stock(), torch.compiler.set_stance("force_eager"):
            assert_same(found, of_the_penalty(model), name, tolerance=1e-4)
