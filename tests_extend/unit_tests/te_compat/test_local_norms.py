"""The local spec's norms are torch's modules, so they must follow a patch of torch's classes."""

from unittest import mock

import mega_adapt
import pytest
import torch
from megatron.core.extensions.transformer_engine import HAVE_TE
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.torch_norm import WrappedTorchNorm

from tests_extend.commons import status_of
from tests_extend.harness.machine import DEVICE
from tests_extend.support.gpt import LLAMA
from tests_extend.support.spec_models import assert_alike, build, loss_and_gradients
from tests_extend.unit_tests.common import DistributedTest


@pytest.mark.parametrize("zero_centred", [False, True])
@pytest.mark.parametrize("kind", [torch.nn.RMSNorm, torch.nn.LayerNorm])
def test_a_forward_that_is_patched_after_the_first_call_runs(kind, zero_centred):
    config = TransformerConfig(
        num_layers=1,
        hidden_size=16,
        num_attention_heads=2,
        normalization=kind.__name__,
        layernorm_zero_centered_gamma=zero_centred,
    )
    norm = WrappedTorchNorm(config, 16).to(DEVICE)
    torch.nn.init.normal_(norm.weight)
    x = torch.randn(3, 2, 16, device=DEVICE)
    before = norm(x)
    with mock.patch.object(kind, "forward", lambda self, x: x.tanh() * self.weight):
        found = norm(x)
    torch.testing.assert_close(found, x.tanh() * (norm.weight + zero_centred))
    found.sum().backward()
    torch.testing.assert_close(norm.weight.grad, x.tanh().sum((0, 1)))
    assert "was replaced" in status_of("WrappedTorchNorm.__new__", "layers").reason
    assert torch.equal(norm(x), before)


@pytest.mark.skipif(HAVE_TE, reason="the local spec may then have other norms")
class TestInAModel(DistributedTest):
    world_size = 1

    def test_the_fused_qk_norms_and_residuals_follow_it_too(self):
        options = {"hidden_dropout": 0.0, "attention_dropout": 0.0, "transformer_impl": "local"}
        options |= {"num_layers": 1, "hidden_size": 32, "num_attention_heads": 2}
        model = build(TransformerConfig(**options, **LLAMA, qk_layernorm=True))
        before, _ = loss_and_gradients(model)
        with mock.patch.object(torch.nn.RMSNorm, "forward", lambda self, x: 9 * x * self.weight):
            found = loss_and_gradients(model)
            with mega_adapt.stock():
                assert_alike(found, loss_and_gradients(model), 1e-5, "patched")
        assert abs(found[0] - before) > 1e-3
