"""`route` against Megatron's own router: results, gradients, logged losses, counts, collectives."""

from tests_extend.commons import initialize_model_parallel, status_of

# isort: split
import functools
import re
from unittest import mock

import mega_adapt
import pytest
import torch
import torch.distributed as dist
import wrapt
from mega_adapt.ops.moe import routing
from mega_adapt.patches.aux_losses.architecture import SEEN
from mega_adapt.patches.moe import router_cases, router_verifying
from mega_adapt.patches.moe.router import route
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.transformer.moe import moe_utils
from megatron.core.transformer.moe import router as megatron
from megatron.core.transformer.moe.router import TopKRouter

from tests_extend.harness.machine import DEVICE, HAS_TE, ON_GPU
from tests_extend.support import routers
from tests_extend.support.routers import EVERY_LOSS, RECORD, assert_as_stock, build
from tests_extend.unit_tests.common import DistributedTest

BF16 = {"bf16": True, "params_dtype": torch.bfloat16}
DEEPSEEK = {
    "moe_router_score_function": "sigmoid",
    "moe_router_enable_expert_bias": True,
    "moe_router_num_groups": 4,
    "moe_router_group_topk": 2,
    "moe_router_topk_scaling_factor": 2.5,
}
needs_gpu = pytest.mark.skipif(not ON_GPU, reason="it needs a GPU")


class Sparser(TopKRouter):
    """It leaves some tokens fewer experts, and gives one expert no weight."""

    def routing(self, logits, **more):
        probs, routing_map = super().routing(logits, **more)
        column = torch.arange(self.num_experts, device=DEVICE)
        return probs * (column != 0), routing_map & (column < 5)


def reversing(function):
    return lambda logits, *args, **kwargs: function(logits.flip(-1), *args, **kwargs)


class TestOnTwoRanks(DistributedTest):
    world_size = 2

    @pytest.mark.parametrize("layout", ["dp", "tp", "cp"])
    @pytest.mark.slow_when_interpreted
    def test_random_options(self, kernels, layout):
        sizes = {"tp": "tensor_model_parallel_size", "cp": "context_parallel_size"}
        initialize_model_parallel(**{sizes[layout]: 2} if layout in sizes else {})
        for padded in False, True:
            assert_as_stock(EVERY_LOSS | {"calculate_per_token_loss": True}, padded=padded)
        for seed in range(8 if ON_GPU else 20):
            options, how = routers.draw_options(f"{layout} {seed}")
            assert_as_stock(options, **how)

    @pytest.mark.skipif(not hasattr(TopKRouter, "_get_aux_loss_groups"), reason="an older router")
    def test_a_pack_may_bring_its_own_context_parallel_group(self):
        initialize_model_parallel()
        pack = PackedSeqParams(local_cp_size=2, cp_group=dist.group.WORLD)
        options = EVERY_LOSS | {"calculate_per_token_loss": True}
        assert_as_stock(options, padded=True, packed_seq_params=pack)

    def test_one_rank_alone_may_use_megatrons_routing(self):
        initialize_model_parallel(2)
        hooked = dist.get_rank() == 1
        assert_as_stock(
            EVERY_LOSS | {"calculate_per_token_loss": True},
            "a forward hook" if hooked else None,
            lambda router: hooked and router.register_forward_hook(lambda *_: None),
            padded=True,
        )


class TestOnOneRank(DistributedTest):
    world_size = 1

    def test_bf16_models(self, kernels):
        initialize_model_parallel()
        fp32 = BF16 | EVERY_LOSS | {"moe_router_dtype": "fp32", "add_bias_linear": True}
        assert_as_stock(fp32 | DEEPSEEK)
        assert status_of("router_gating_linear").ran
        if kernels == "torch" or ON_GPU:  # a CPU's topk breaks ties in its own way
            assert_as_stock(BF16)
            rounds = "type_as(logits)" in re.findall("torch.sigmoid.*", routers.ROUTING)[0]
            assert_as_stock(BF16 | DEEPSEEK, "rounds scores" if rounds else None)

    def test_what_the_kernel_does_not_know_goes_to_megatrons_routing(self):
        initialize_model_parallel()
        assert_as_stock({"kind": Sparser} | EVERY_LOSS, "test_moe_router.Sparser")
        assert_as_stock({"moe_router_dtype": "fp64"} | EVERY_LOSS, "float64")
        assert_as_stock({"moe_router_load_balancing_type": "sinkhorn"}, "sinkhorn")
        assert_as_stock({"moe_enable_routing_replay": True}, "replays")
        assert_as_stock({"moe_expert_capacity_factor": 0.5}, "drops tokens")
        assert_as_stock({"num_moe_experts": 1025}, "more than 1024")
        if "moe_num_hash_layers" in routers.FIELDS:
            hashed = {"moe_num_hash_layers": 2, "hash_moe_vocab_size": 18}
            ids = torch.arange(18, device=DEVICE).view(2, 9)
            assert_as_stock(hashed, "hash", input_ids=ids)
        if hasattr(TopKRouter, "quantile_balancing"):
            assert_as_stock(
                {"moe_router_load_balancing_type": "quantile_balancing"}, "quantile", rows=4
            )

        def halve(router):
            router.register_forward_hook(lambda _, __, result: (result[0] / 2, result[1]))

        def replace(router):
            router.routing = reversing(router.routing)

        assert_as_stock({}, "a forward hook", halve)
        assert_as_stock({}, "routing was replaced on this", replace)

    def test_routing_that_a_framework_patched_in_is_kept(self):
        initialize_model_parallel()
        name, original = "topk_routing_with_score_function", TopKRouter.routing

        def routing(self, logits, **more):  # as verl replaces it
            return original(self, logits.flip(-1), **more)

        with mock.patch.object(TopKRouter, "routing", routing):
            assert_as_stock({}, "routing was replaced")
        wrapper = functools.wraps(getattr(megatron, name))(reversing(getattr(megatron, name)))
        with mock.patch.object(megatron, name, wrapper):
            assert_as_stock({}, f"{name} was replaced")

        assert_as_stock({})
        flipped = wrapt.FunctionWrapper(
            getattr(megatron, name), lambda f, _, a, k: reversing(f)(*a, **k)
        )
        with mock.patch.object(megatron, name, flipped):
            assert_as_stock({}, f"{name} was replaced")

        # slime edits Megatron's source.
        line = "    num_tokens, num_experts = logits.shape\n"
        source = routers.ROUTING.replace(line, f"{line}    logits = logits.flip(-1)\n")
        edited = {}
        exec(source, vars(moe_utils), edited)
        with mock.patch.object(megatron, name, edited[name]):
            assert_as_stock({}, "uses flip, which we do not know")

    def test_a_pre_hook_runs_and_the_logged_mean_learns_of_the_model(self):
        initialize_model_parallel()
        assert_as_stock({}, None, lambda r: r.register_forward_pre_hook(lambda _, x: (-x[0], x[1])))
        SEEN.last, router = None, build(**EVERY_LOSS)
        route(router, torch.randn(4, 1, 16, device=DEVICE), None, RECORD)
        assert SEEN.last is router.config
        assert "routing" not in vars(router)

    def test_the_expert_bias_counts_no_padding_on_any_release(self):
        initialize_model_parallel()
        router, padding = build(**DEEPSEEK), torch.arange(6, device=DEVICE).view(3, 2) > 3
        _, chosen = route(router, torch.randn(3, 2, 16, device=DEVICE), padding, RECORD)
        wanted = chosen[:4].flatten().bincount(minlength=8)
        assert router.local_tokens_per_expert.tolist() == wanted.tolist()

    def test_an_observer_of_the_scores_sees_them(self):
        observation = pytest.importorskip("megatron.core.tensor_observation")
        initialize_model_parallel()
        seen = []
        kinds = frozenset({"router_logits", "router_diagnostics"})
        with observation.capture_tensor_observations(lambda _, name, *__: seen.append(name), kinds):
            route(build(), torch.randn(4, 1, 16, device=DEVICE), None, RECORD)
        assert set(seen) == kinds

    def test_verify_passes_the_kernel_and_stops_a_wrong_one(self, kernels):
        initialize_model_parallel()
        mega_adapt.configure(verify=1)
        assert_as_stock(DEEPSEEK | EVERY_LOSS, mode="recompute")
        assert_as_stock(EVERY_LOSS, padded=True)
        assert RECORD.findings.largest["router's gradients"] < 1e-5

        faults = {
            "chosen experts": lambda logits, bias, *more: (logits, None, *more),
            "weights": lambda *given: (*given[:3], given[3]._replace(scale=2.51), given[4]),
        }
        for what, fault in faults.items():

            def wrong(*given, fault=fault):
                return routing.choose_experts(*fault(*given))

            with (
                mock.patch.object(router_verifying, "choose_experts", wrong),
                pytest.raises(mega_adapt.PatchError, match=what),
            ):
                route(build(**DEEPSEEK), torch.randn(32, 1, 16, device=DEVICE), None, RECORD)

    @needs_gpu
    @pytest.mark.parametrize("dtype", ["fp32", None])
    def test_the_same_logits_choose_the_very_experts_that_megatron_does(self, dtype):
        initialize_model_parallel()
        large = BF16 | {"num_moe_experts": 128, "moe_router_topk": 8, "moe_router_dtype": dtype}
        hidden = torch.randn(2**15, 2, 16, device=DEVICE, dtype=torch.bfloat16)
        scores = [{"moe_router_score_function": score} for score in routers.SCORES]
        for options in (
            *scores,
            {"moe_router_pre_softmax": True},
            DEEPSEEK | {"moe_router_group_topk": 4, "moe_router_num_groups": 8},
        ):
            router = build(**large | options)
            with routers.kernel_calls() as calls:
                _, taken = routers.through_route(router, hidden, None)
            assert calls or router_cases._rounds_scores()
            assert torch.equal(taken, routers.by_itself(router, hidden, None)[1]), options

    @needs_gpu
    @pytest.mark.parametrize("kind", [TopKRouter, Sparser])
    def test_a_cuda_graph_replays_it_bit_for_bit(self, kind):
        initialize_model_parallel()
        options = {"moe_router_dtype": "fp32", "moe_router_fusion": HAS_TE and kind is TopKRouter}
        losses = {"moe_router_load_balancing_type": "seq_aux_loss", "moe_aux_loss_coeff": 0.1}
        router = build(kind, **BF16, **options, **losses, moe_z_loss_coeff=0.1)
        hidden = torch.randn(700, 2, 16, device=DEVICE, dtype=torch.bfloat16).requires_grad_()
        padding = torch.rand(700, 2, device=DEVICE) < 0.2

        def step():
            weights, chosen = route(router, hidden, padding, RECORD)
            gradients = torch.autograd.grad(weights.square().sum(), (hidden, router.weight))
            return weights.detach(), chosen, *gradients

        step()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            replayed = step()
        hidden.data.normal_()
        graph.replay()
        torch.testing.assert_close(replayed, step(), rtol=0, atol=0)
