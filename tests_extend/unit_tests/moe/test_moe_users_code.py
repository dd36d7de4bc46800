"""What users and frameworks really change in an MoE layer, beside float64 or stock."""

import contextlib
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist

from tests_extend.commons import initialize_model_parallel, status_of
from tests_extend.harness.machine import DEVICE
from tests_extend.support.moe_layers import (
    WIDTH,
    Layout,
    build,
    config_of,
    in_float64,
    one_pass,
    tokens_of,
)
from tests_extend.unit_tests.common import DistributedTest
from tests_extend.unit_tests.moe.test_moe_hazards import (
    FORWARD,
    assert_left_to_stock,
    input_of,
    last_linear,
)

# isort: split
import mega_adapt
from megatron.core.fusions.fused_bias_geglu import quick_gelu

LINEAR = "megatron.core.tensor_parallel.layers:linear_with_grad_accumulation_and_async_allreduce"


def quantising(original):
    def linear(input, weight, **options):
        return original(input, weight + ((4 * weight).round() / 4 - weight).detach(), **options)

    return linear


class TestOneRank(DistributedTest):
    world_size = 1

    def test_a_linear_function_that_quantises_weights_reaches_the_experts(self):
        initialize_model_parallel()
        layer, ddp = build(config_of(Layout()))
        plain, _ = one_pass(layer, ddp)
        mega_adapt.register_patch(LINEAR, quantising)
        assert_left_to_stock(layer, ddp, "by register_patch")
        assert not np.allclose(one_pass(layer, ddp)[0]["output"], plain["output"], atol=0.01)

    def test_fused_quick_geglu_clamps_after_it_adds_the_bias(self):
        initialize_model_parallel()
        options = {"activation_func": quick_gelu, "activation_func_clamp_value": 0.5}
        config = config_of(Layout(), **options, add_bias_linear=True, bias_activation_fusion=True)
        layer, _ = build(config)
        x = input_of(layer).flatten(0, 1).double()
        logits = x @ layer.router.weight.double().t() + layer.router.bias
        probs = logits.masked_fill(logits < logits.topk(3).values[:, -1:], -torch.inf).softmax(-1)
        wanted = 0
        for expert, prob in zip(layer.experts.local_experts, probs.t(), strict=True):
            first, second = expert.linear_fc1, expert.linear_fc2
            gate, up = (x @ first.weight.double().t() + first.bias).chunk(2, -1)
            gate, up = gate.clamp(max=0.5), up.clamp(-0.5, 0.5)
            inner = gate * (1.702 * gate).sigmoid() * up
            wanted += prob[:, None] * (inner @ second.weight.double().t() + second.bias)
        found = layer(input_of(layer))[0].flatten(0, 1).double()
        torch.testing.assert_close(found, wanted, rtol=1e-4, atol=1e-4)
        assert status_of(FORWARD).ran


class TestTwoRanks(DistributedTest):
    timeout = 120

    def test_shared_experts_are_called_and_held_back_as_in_stock(self):
        layout, calls = Layout(ep=2), {}
        initialize_model_parallel(**layout.sizes)
        options = {"moe_shared_expert_intermediate_size": WIDTH, "moe_shared_expert_overlap": True}
        layer, ddp = build(config_of(layout, **options))
        shared = layer.token_dispatcher.shared_experts
        for side, block in ("ours", contextlib.nullcontext), ("stock", mega_adapt.stock):
            layer.token_dispatcher.shared_experts = spy = mock.Mock(wraps=shared, spec=shared)
            with block():
                one_pass(layer, ddp)
            calls[side] = [name for name, *_ in spy.method_calls]
        assert status_of(FORWARD).ran
        assert calls["ours"] == calls["stock"] != []

    def test_a_hook_on_one_rank_keeps_overlapped_buckets_in_step_without_grad_buckets(self):
        mega_adapt.configure(disable="grad_buckets")
        initialize_model_parallel()
        layer, ddp = build(config_of(Layout()), overlap_grad_reduce=True, bucket_size=1000)
        if dist.get_rank() == 0:
            last_linear(layer).register_forward_hook(lambda *_: None)
        x, upstream = (each.to(DEVICE) for each in tokens_of(dist.get_rank()))
        for _ in range(2):  # Megatron overlaps from the second step
            ddp.zero_grad_buffer()
            ddp(x)[0].backward(upstream)
            ddp.finish_grad_sync()
        wanted = in_float64(Layout(ep=2))  # the sum over two ranks of tokens
        for index, expert in enumerate(layer.experts.local_experts):
            found = 2 * expert.linear_fc2.weight.main_grad.cpu().numpy()
            true = wanted[f"expert {index}.linear_fc2.weight"]
            np.testing.assert_allclose(found, true, rtol=1e-3, atol=1e-4)
        assert "need the feature grad_buckets" in status_of(FORWARD).reason
