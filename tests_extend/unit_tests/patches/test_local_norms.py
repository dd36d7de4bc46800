"""The local spec's norms are torch's modules, so they must follow a patch of torch's classes."""

from unittest import mock

import pytest
import torch
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.torch_norm import WrappedTorchNorm

from tests_extend.commons import status_of
from tests_extend.machine import DEVICE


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
