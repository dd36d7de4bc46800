"""The residual's gradient is added in the backward of the layer's own norm, and of no other."""

import copy
from unittest import mock

import mega_adapt
import pytest
import torch
from mega_adapt.ops.layers import norm

from tests_extend.commons import initialize_model_parallel
from tests_extend.layers import assert_same, logits_of, model_of, results_of
from tests_extend.unit_tests.common import DistributedTest

MOE = {"num_moe_experts": 4, "moe_shared_expert_intermediate_size": 16}
SELECTIVE = {"recompute_granularity": "selective", "recompute_modules": ["core_attn", "mlp"]}


def probed(when, **options):
    """A copy of the last norm reads the second layer's input, and is trained after the model."""
    model, read = model_of(**options), []
    layer, probe = model.decoder.layers[1], copy.deepcopy(model.decoder.final_layernorm)

    def hook(module, arguments, *_):
        read.append(probe(arguments[0]))

    if when == "alone":
        layer.input_layernorm = torch.nn.Identity()
    if when == "before":
        layer.input_layernorm.register_forward_pre_hook(hook)
    else:
        layer.input_layernorm.register_forward_hook(hook)
    results = results_of(model)
    assert probe.weight.grad is None
    (results["probe"],) = torch.autograd.grad(read[0].sin().sum(), probe.weight)
    return results


class TestResidual(DistributedTest):
    world_size = 1

    @pytest.mark.parametrize("when", ["before", "after", "alone"])
    def test_a_probe_on_a_layers_input_has_a_later_backward_of_its_own(self, when):
        initialize_model_parallel()
        for fused in False, True:
            found = probed(when, bias_dropout_fusion=fused)
            with mega_adapt.stock(), torch.compiler.set_stance("force_eager"):
                assert_same(found, probed(when, bias_dropout_fusion=fused), when)

    def test_the_layers_own_norms_take_all_four_residuals(self):
        initialize_model_parallel()
        leads_to, answers = norm._leads_to, []

        def watched(*nodes):
            answers.append(leads_to(*nodes))
            return answers[-1]

        for options in {}, {"qk_layernorm": True}, MOE, SELECTIVE:
            answers.clear()
            with mock.patch.object(norm, "_leads_to", watched):
                logits_of(model_of(**options))
            assert answers == [True] * 4, options
