"""What an MoE layer leaves to stock, and what it still does for the modules that it skips."""

import contextlib
import copy
import types
import warnings
from unittest import mock

import numpy as np
import pytest
import torch

from tests_extend.commons import forget_what_ran, initialize_model_parallel, status_of
from tests_extend.harness.machine import DEVICE, ON_GPU
from tests_extend.support.moe_layers import WIDTH, Layout, build, config_of, one_pass, tokens_of
from tests_extend.unit_tests.common import DistributedTest

# isort: split
import mega_adapt
from mega_adapt.patches.moe import stock_cases, verifying
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.transformer.moe import token_dispatcher

GROUPED = {"transformer_impl": "transformer_engine", "moe_grouped_gemm": True}
BF16 = GROUPED | {"bf16": True, "params_dtype": torch.bfloat16, "moe_router_dtype": "fp32"}
FORWARD = "MoELayer.forward"


def last_linear(layer):
    return getattr(layer.experts, "local_experts", [layer.experts])[-1].linear_fc2


def doubled(function):
    """As a library would wrap it. The first result is doubled, so skipping this would show."""

    def wrapper(*args, **kwargs):
        result = function(*args, **kwargs)
        return (2 * result[0], *result[1:]) if isinstance(result, tuple) else 2 * result

    return wrapper


def wrapping(owner, name):
    return mock.patch.object(owner, name, doubled(getattr(owner, name)))


def hooking(module):
    return module.register_forward_hook(lambda _, __, result: (2 * result[0], result[1]))


@contextlib.contextmanager
def subclassing(module):
    kind = type(module)
    module.__class__ = types.new_class(
        kind.__name__, (kind,), None, lambda n: n.update(__module__="lib")
    )
    yield


MEDDLING = {
    "a hook on the experts": (lambda layer: hooking(layer.experts), "hooks"),
    "a hook on a linear": (lambda layer: hooking(last_linear(layer)), "hooks"),
    "a pre-hook": (
        lambda layer: last_linear(layer).register_forward_pre_hook(lambda _, x: (2 * x[0], *x[1:])),
        "hooks",
    ),
    "a backward hook": (
        lambda layer: layer.experts.register_full_backward_hook(lambda *_: None),
        "hooks",
    ),
    "a global hook": (
        lambda _: torch.nn.modules.module.register_module_forward_hook(lambda *_: None),
        "hooks",
    ),
    "a linear's forward": (lambda layer: wrapping(last_linear(layer), "forward"), "replaced"),
    "the experts' class": (lambda layer: wrapping(type(layer.experts), "forward"), "replaced"),
    "a stage": (lambda layer: wrapping(type(layer), "combine"), "combine was replaced in MoELayer"),
    "the dispatcher": (lambda layer: wrapping(layer.token_dispatcher, "token_combine"), "token_c"),
    "a permutation": (lambda _: wrapping(token_dispatcher, "unpermute"), "unpermute was"),
    "a subclass of the experts": (lambda layer: subclassing(layer.experts), "class lib."),
    "an adapter": (lambda layer: subclassing(last_linear(layer)), "class lib."),
    "FSDP": (
        lambda layer: mock.patch.object(
            next(layer.experts.parameters()), "__fsdp_param__", True, create=True
        ),
        "FSDP",
    ),
}
UNSERVED = {
    "moe_expert_capacity_factor is set": {"moe_expert_capacity_factor": 0.5},
    "moe_apply_probs_on_input is set": {
        "moe_apply_probs_on_input": True,
        "moe_router_topk": 1,
        "moe_router_pre_softmax": True,
    },
    "do not know the experts' activation": {"activation_func": torch.tanh},
}


def assert_left_to_stock(layer, ddp, reason):
    forget_what_ran()
    found, _ = one_pass(layer, ddp)
    row = status_of(FORWARD)
    assert not row.ran or "the experts run their own code" in row.reason, reason
    assert reason in row.reason, row.reason
    with mega_adapt.stock():
        wanted, _ = one_pass(layer, ddp)
    for name in wanted:
        np.testing.assert_allclose(found[name], wanted[name], 1e-4, 1e-5, err_msg=reason)


def input_of(layer):
    return tokens_of(torch.distributed.get_rank())[0].to(DEVICE, layer.config.params_dtype)


class TestOneRank(DistributedTest):
    world_size = 1

    def test_hooks_adapters_replaced_methods_and_other_settings_get_stock(self):
        initialize_model_parallel()
        for meddle, reason in MEDDLING.values():
            for options in {}, GROUPED:
                layer, ddp = build(config_of(Layout(), **options))
                with meddle(layer):
                    assert_left_to_stock(layer, ddp, reason)
        for reason, options in UNSERVED.items():
            assert_left_to_stock(*build(config_of(Layout(), **options)), reason)

    def test_a_setting_that_changes_later_or_in_the_experts_own_copy_gets_stock(self):
        initialize_model_parallel()
        layer, ddp = build(config_of(Layout()))
        one_pass(layer, ddp)
        assert status_of(FORWARD).ran
        with mock.patch.object(layer.config, "moe_expert_capacity_factor", 0.5):
            assert_left_to_stock(layer, ddp, "moe_expert_capacity_factor")
        for field in "fp4", "delay_wgrad_compute", "cpu_offloading", "moe_enable_deepep":
            config = copy.copy(layer.config)
            setattr(config, field, True)
            with mock.patch.object(layer.experts, "config", config):
                reason = stock_cases.why_stock(type(layer).forward, layer, None)
                assert reason == f"{field} is set"

    def test_a_hook_on_the_router_fires_and_a_swapped_weight_is_used(self):
        initialize_model_parallel()
        layer, _ = build(config_of(Layout()))
        x, seen = input_of(layer), []
        before, _ = layer(x)
        with layer.router.register_forward_hook(lambda _, __, result: seen.append(result[1])):
            forget_what_ran()
            torch.testing.assert_close(layer(x)[0], before)
        assert status_of(FORWARD).ran
        assert seen[0].sum(1).tolist() == [3] * len(x.flatten(0, 1))
        linear = last_linear(layer)
        linear.weight = torch.nn.Parameter(2 * linear.weight.detach())
        with mega_adapt.stock():
            wanted, _ = layer(x)
        assert not torch.allclose(wanted, before)
        with torch.inference_mode():
            torch.testing.assert_close(layer.eval()(x)[0], wanted)

    def test_the_stages_may_be_called_one_by_one_as_partial_graphs_and_overlap_schedules_do(self):
        initialize_model_parallel()
        layer, _ = build(config_of(Layout(), moe_shared_expert_intermediate_size=WIDTH))
        x = input_of(layer)
        whole, _ = layer(x)
        rows, probs = layer.dispatch(*layer.preprocess(x, *layer.route(x)))
        output = layer.combine(layer.routed_experts_compute(rows, probs)[0])
        torch.testing.assert_close(
            layer.postprocess(output, layer.shared_experts_compute(x)), whole
        )

        layer.fwd_execution_map = "route"
        rows, probs, shared = layer(x, intermediate_tensors=())
        layer.fwd_execution_map = "expert_compute"
        output, _ = layer(None, intermediate_tensors=(rows, probs))
        layer.fwd_execution_map = "postprocess"
        torch.testing.assert_close(layer(None, intermediate_tensors=(output, shared)), whole)
        assert "partial CUDA graphs" in status_of(FORWARD).reason

    def test_verify_changes_no_bit_and_stops_on_a_wrong_result_or_gradient(self):
        initialize_model_parallel()
        options = BF16 | {"gradient_accumulation_fusion": True, "add_bias_linear": True}
        layer, ddp = build(config_of(Layout(), **options))
        wanted, _ = one_pass(layer, ddp)
        mega_adapt.configure(verify=10)
        found, _ = one_pass(layer, ddp)
        assert all(np.array_equal(found[name], wanted[name]) for name in wanted)
        assert "gradients within" in status_of(FORWARD).verified

        def with_wrong_gradient(tokens, *rest, run=verifying.run_experts):
            return run(2 * tokens - tokens.detach(), *rest)

        faults = {"results": doubled(verifying.run_experts), "gradients": with_wrong_gradient}
        for what, fault in faults.items():
            stops = pytest.raises(mega_adapt.PatchError, match=f"{what} of .*DISABLE=moe")
            with mock.patch.object(verifying, "run_experts", fault), stops:
                one_pass(layer, ddp)


class TestTwoRanks(DistributedTest):
    def test_a_hook_may_take_experts_from_a_token(self):
        layout, figures = Layout(ep=2), {}
        initialize_model_parallel(**layout.sizes)

        def thinned(router, inputs, result):
            kept = torch.arange(result[1].numel(), device=DEVICE).view_as(result[1]) % 3 > 0
            return result[0] * kept, result[1] & kept

        # Of stock's dispatchers, only the second can do it.
        for dispatcher, block in (
            ("alltoall", contextlib.nullcontext),
            ("allgather", mega_adapt.stock),
        ):
            layer, ddp = build(config_of(layout, moe_token_dispatcher_type=dispatcher))
            with layer.router.register_forward_hook(thinned), block():
                figures[dispatcher], _ = one_pass(layer, ddp)
        assert status_of(FORWARD).ran
        torch.testing.assert_close(*figures.values(), rtol=1e-4, atol=1e-4)

    @pytest.mark.parametrize("options", [{}, GROUPED], ids=["sequential", "grouped"])
    def test_the_experts_wait_for_their_weights_to_be_gathered(self, options):
        initialize_model_parallel()

        def third_output():
            overlaps = dict.fromkeys(["overlap_grad_reduce", "overlap_param_gather"], True)
            config = config_of(Layout(), **options)
            layer, ddp = build(config, **overlaps, use_distributed_optimizer=True, bucket_size=4000)
            adam = OptimizerConfig(
                lr=0.05, adam_eps=0.1, use_distributed_optimizer=True, overlap_param_gather=True
            )
            optimizer = get_megatron_optimizer(adam, [ddp])
            for _ in range(3):
                ddp.zero_grad_buffer()
                output, _ = ddp(input_of(layer))
                output.square().sum().backward()
                ddp.finish_grad_sync()
                optimizer.step()
            return output.detach()

        found = third_output()
        assert status_of(FORWARD).ran
        assert not status_of(FORWARD).reason
        mega_adapt.configure(disable="moe")
        torch.testing.assert_close(found, third_output(), rtol=1e-3, atol=1e-4)


@contextlib.contextmanager
def counting_waits():
    waits, synchronize = [], torch.cuda.Event.synchronize

    def counted(event):
        waits.append("an event")
        synchronize(event)

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            with mock.patch.object(torch.cuda.Event, "synchronize", counted):
                yield waits
        finally:
            torch.cuda.set_sync_debug_mode("default")
    waits += [f"{w.filename}:{w.lineno}" for w in caught if "called a synchron" in str(w.message)]


@pytest.mark.skipif(not ON_GPU, reason="needs a GPU")
class TestWaits(DistributedTest):
    world_size = 1, 2

    def test_the_host_waits_once_with_expert_parallelism_and_else_never(self):
        layout = Layout(ep=torch.distributed.get_world_size())
        initialize_model_parallel(**layout.sizes)
        for dispatcher in "alltoall", "allgather":
            layer, ddp = build(config_of(layout, **BF16, moe_token_dispatcher_type=dispatcher))
            x = input_of(layer).requires_grad_()
            for _ in range(2):  # the first call compiles
                with counting_waits() as waits:
                    ddp(x)[0].sum().backward()
            assert len(waits) == layout.ep - 1, (dispatcher, waits)
            with mega_adapt.stock(), counting_waits() as waits:
                ddp(x)
            assert waits


@pytest.mark.skipif(not ON_GPU, reason="needs a GPU")
class TestGraph(DistributedTest):
    world_size, fresh = 1, True

    def test_a_captured_layer_follows_new_tokens_to_other_experts(self):
        initialize_model_parallel()
        torch.cuda.set_stream(stream := torch.cuda.Stream())
        options = BF16 | {"moe_shared_expert_intermediate_size": WIDTH}
        layer, ddp = build(config_of(Layout(), **options, gradient_accumulation_fusion=True))
        x, upstream = (each.to(DEVICE, torch.bfloat16) for each in tokens_of(0))

        def run():
            ddp.zero_grad_buffer()
            leaf = x.detach().requires_grad_()
            output, _ = ddp(leaf)
            output.backward(upstream)
            return output.detach(), leaf.grad, *(each.main_grad for each in layer.parameters())

        run()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
            captured = run()
        x.copy_(tokens_of(1)[0])
        graph.replay()
        replayed = [each.clone() for each in captured]
        torch.testing.assert_close(replayed, run(), rtol=0, atol=0)
        assert status_of(FORWARD).ran
        assert not status_of(FORWARD).reason
