"""The residual's gradient is added in the backward of the layer's own norm, and of no other."""

import copy
from unittest import mock

import mega_adapt
import pytest
import torch
from mega_adapt.ops._device import kernels_for
from megatron.core.fusions import fused_bias_dropout

from tests_extend.commons import initialize_model_parallel, status_of
from tests_extend.harness.machine import DEVICE
from tests_extend.support.layers import assert_same, model_of, results_of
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

    def test_the_layers_own_norms_add_the_residuals_gradients(self):
        initialize_model_parallel()
        # An MoE layer and a recomputed MLP are called by the layer's own code, after its norm.
        for options, halves in ({}, 4), ({"qk_layernorm": True}, 4), (MOE, 2), (SELECTIVE, 2):
            model, kernels = model_of(**options), kernels_for("norm", torch.empty(0, device=DEVICE))
            with mock.patch.object(kernels, "norm_backward", wraps=kernels.norm_backward) as calls:
                results_of(model)
            assert sum(call.args[4] is not None for call in calls.mock_calls) == halves, options

    def test_a_replaced_addition_is_called(self):
        def halving(x_with_bias, residual, prob, training):
            return residual + x_with_bias[0] / 2

        x, residual = torch.randn(2, 5, device=DEVICE)
        add = fused_bias_dropout.get_bias_dropout_add(training=True, fused=True)
        torch.testing.assert_close(add((x, None), residual, 0.0), residual + x)
        assert not status_of("bias_dropout_add_fused_train").reason
        with (
            mock.patch.object(fused_bias_dropout, "_bias_dropout_add_func", halving),
            torch.compiler.set_stance("force_eager"),
        ):
            torch.testing.assert_close(add((x, None), residual, 0.0), residual + x / 2)
        assert "_bias_dropout_add_func" in status_of("bias_dropout_add_fused_train").reason
