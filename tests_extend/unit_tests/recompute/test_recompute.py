"""A recomputed step gives the gradients of one that is not, and skips what it says."""

from tests_extend.commons import initialize_model_parallel, status_of

# isort: split
import contextlib
import gc
import weakref
from unittest import mock

import mega_adapt
import pytest
import torch
import torch.distributed as dist
from mega_adapt.ops import stretch
from mega_adapt.patches.recompute import passes

from tests_extend.harness.machine import HAS_TE, ON_GPU
from tests_extend.support.recomputing import FULL, LAYERS, MOE, Marked, Model, assert_same
from tests_extend.support.release import RELEASE
from tests_extend.unit_tests.common import DistributedTest

BIASES = {"add_bias_linear": True, "normalization": "LayerNorm"}
BALANCED = {"moe_router_enable_expert_bias": True, "moe_router_score_function": "sigmoid"}
BALANCED["moe_router_bias_update_rate"] = 0.0  # so that every step is the same
MODELS = {
    "dense": {},
    "local-with-biases": {"te_spec": False, **BIASES},
    "packed": {"te_spec": False, "packed": True, "qk_layernorm": True},
    "dropout": {"hidden_dropout": 0.2, "attention_dropout": 0.2, "bias_dropout_fusion": False},
    "mtp": {"mtp_num_layers": 1},
    "frozen": {"edit": lambda gpt: gpt.decoder.layers[0].requires_grad_(False)},
    "moe": MOE | BALANCED | {"moe_z_loss_coeff": 0.1, "moe_shared_expert_intermediate_size": 16},
}


def check(options, budgets=(0, 0.02, "inf"), recomputation=FULL):
    """Gives the calls of each budget's backward."""
    wanted, model, calls = Model(**options).step(), Model(**options, **recomputation), []
    for budget in budgets:
        mega_adapt.configure(activation_memory_mib=budget)
        assert_same(model.step(), wanted)
        calls.append(model.calls)
    assert status_of("checkpoint", "recompute").ran
    return calls


class TestOneRank(DistributedTest):
    world_size = 1

    @pytest.mark.parametrize("name", MODELS)
    def test_any_budget_gives_the_step_without_recomputation(self, name):
        initialize_model_parallel()
        least, some, most = check(MODELS[name])
        if name == "moe":  # the one combine is backward's own, and the shared expert runs whole
            assert [each["combine"] for each in (least, most)] == [LAYERS, LAYERS]
            assert [each["gemm_and_activation"] for each in (least, most)] == [LAYERS, 0]
        else:
            assert least["linear"] == 3 * LAYERS + 4 * (name == "mtp")
            assert most["linear"] == 0 < some["linear"] < least["linear"] + (name == "dropout")

    @pytest.mark.parametrize("method", ["uniform", "block"])
    def test_a_checkpoint_of_two_layers_and_layers_without_one(self, method):
        if method == "uniform" and RELEASE < (0, 17):
            pytest.skip("this release reads past its last layer")
        initialize_model_parallel()
        spans = FULL | {"recompute_method": method, "recompute_num_layers": 2}
        least, _, most = check(MODELS["dropout"] | {"num_layers": 3}, recomputation=spans)
        assert (least["linear"], most["linear"]) == ({"uniform": 10, "block": 6}[method], 0)

    @pytest.mark.parametrize("budget", [0.005, 0.012, 0.03, 0.05])
    def test_what_waits_for_backward_stays_within_the_budget(self, budget):
        initialize_model_parallel()
        mega_adapt.configure(activation_memory_mib=budget)
        model = Model(te_spec=False, **FULL)
        waiting = [model.forward() for _ in range(3)]
        held = sum(passes._waiting.values()) / 2**20
        assert held <= budget
        assert held > 0.4 * budget or (ON_GPU and budget == 0.005), (
            held
        )  # no part is so small there
        del waiting
        assert not passes._waiting

    def test_a_kept_graph_holds_none_of_its_inputs_and_dies_without_a_collection(self):
        initialize_model_parallel()
        gc.disable()
        x, weight = torch.randn(4, 3), torch.nn.Parameter(torch.randn(3, 3))
        kept, given = stretch.Stretch([x]), weakref.ref(x.untyped_storage())
        output = weakref.ref(kept.record(lambda x: (x[1:] @ weight).exp(), True).untyped_storage())
        del x
        assert (given(), bool(output())) == (None, True)
        del kept
        assert output() is None
        gc.enable()

    def test_a_second_backward_recomputes_everything(self):
        initialize_model_parallel()
        mega_adapt.configure(activation_memory_mib="inf")
        model = Model(te_spec=False, **FULL)  # Transformer Engine has no second backward
        weight = model.gpt.decoder.layers[0].mlp.linear_fc1.weight
        with model.ddp.no_sync():
            loss = model.forward(is_first=False).sum()
            loss.backward(retain_graph=True)
            once = weight.main_grad.clone()
            loss.backward()
        torch.testing.assert_close(weight.main_grad, 2 * once)

    @pytest.mark.parametrize(
        "where",
        [
            "",
            "mlp",
            "mlp.linear_fc2",
            "self_attention.linear_proj",
            "self_attention.core_attention",
        ],
    )
    def test_hooks_see_true_values_and_may_edit_them_unseen(self, where):
        initialize_model_parallel()
        mega_adapt.configure(activation_memory_mib="inf")
        model, seen = Model(**FULL | {"recompute_num_layers": 2}), []

        def hook(_, args, output):
            output = output[0] if isinstance(output, tuple) else output
            seen.append(output.detach().clone())
            if "core" not in where:  # whose backward reads it
                output.data.mul_(1.5)

        def pre_hook(_, args):
            if where.endswith("proj"):
                args[0].data.mul_(1.5)

        module = model.gpt.decoder.layers[0].get_submodule(where)
        module.register_forward_hook(hook), module.register_forward_pre_hook(pre_hook)
        found = model.step()
        torch.testing.assert_close(*seen)
        mega_adapt.configure(disable="recompute")
        assert_same(found, model.step())

    def test_by_default_the_head_pays_for_attentions_output(self):
        initialize_model_parallel()
        options = {"te_spec": False, "vocabulary": 2048, "hidden_size": 16}
        wanted, model = Model(**options).step(), Model(**options, **FULL)
        for _ in range(3):  # we first meet the head, and then learn that it can be fused
            assert_same(model.step(), wanted)
        with mock.patch("mega_adapt.patches.head.model.PerToken.apply") as head:
            head.return_value = torch.zeros(16, 2)
            model.forward()
        kept = passes.plan_for.__globals__["_plans"][model.gpt.decoder].spent
        assert kept >= LAYERS * 32 * 16 * 4
        assert 16 <= head.call_args.args[-1].chunk <= 32 - kept / (2048 * 4)

    @pytest.mark.skipif(not ON_GPU, reason="it reads the GPU's peak")
    @pytest.mark.parametrize("vocabulary", [64, 2**16])
    @pytest.mark.parametrize("more", [{}, MOE], ids=["dense", "moe"])
    def test_by_default_the_peak_is_not_above_stocks(self, vocabulary, more):
        initialize_model_parallel()
        sizes = {"hidden_size": 256, "ffn_hidden_size": 1024, "num_layers": 4, "length": 4096}
        half = {"bf16": True, "params_dtype": torch.bfloat16, "gradient_accumulation_fusion": False}
        model, peaks = Model(vocabulary=vocabulary, **sizes | half | more | FULL), []
        for disabled in (), (), (), ("recompute", "head", "layers", "moe"):
            mega_adapt.configure(disable=disabled)
            torch.cuda.reset_peak_memory_stats()
            with model.ddp.no_sync():
                model.forward(is_first=False).sum().backward()
            peaks.append(torch.cuda.max_memory_allocated())
        assert max(peaks[:3]) <= peaks[3], peaks

    def test_verify_finds_a_kept_value_that_has_changed(self):
        initialize_model_parallel()
        mega_adapt.configure(activation_memory_mib="inf", verify=2)
        model = Model(**FULL)
        assert_same(model.step(), Model().step())
        assert "kept activations within" in status_of("checkpoint", "recompute").verified

        def spoil():
            next(iter(passes._waiting)).tapes[0].kept(passes.Part.PREACT)[0].tensor.data.mul_(2)

        with pytest.raises(mega_adapt.PatchError, match="MEGA_ADAPT_DISABLE=recompute"):
            model.step(spoil)


GATHERING = MOE | {"moe_token_dispatcher_type": "allgather"}
LAYOUTS = {
    "tensor": ({"tensor_model_parallel_size": 2}, {"sequence_parallel": False, **BIASES}),
    "sequence": ({"tensor_model_parallel_size": 2}, MODELS["dropout"]),
    "context": ({"context_parallel_size": 2}, {"te_spec": False}),
    "experts": ({"expert_model_parallel_size": 2}, MODELS["moe"]),
    "sharded-experts": ({"tensor_model_parallel_size": 2}, MOE),
    "gathered-experts": ({"expert_model_parallel_size": 2}, GATHERING),
}


class _Marking(torch.autograd.Function):
    """It gives no view, which Megatron would turn into a plain tensor."""

    forward = staticmethod(lambda _, x: torch.Tensor._make_subclass(Marked, x.clone()))
    backward = staticmethod(lambda _, gradient: gradient.as_subclass(torch.Tensor))


def _marking(_, args, kwargs):
    return args, kwargs | {"hidden_states": _Marking.apply(kwargs["hidden_states"])}


class TestTwoRanks(DistributedTest):
    @pytest.mark.parametrize("name", LAYOUTS)
    def test_ranks_skip_together_even_if_their_budgets_differ(self, name):
        layout, options = LAYOUTS[name]
        initialize_model_parallel(**layout)
        least, most, _ = check(options, (0, "inf", "inf" if dist.get_rank() else 0))
        if name == "experts":  # backward's own three, and the rows again; stock makes six
            counts = [each["all_to_all_single"] for each in (least, most)]
            assert counts == [4 * LAYERS, 3 * LAYERS], counts
        elif "experts" not in name:
            assert (least["linear"], most["linear"]) == (3 * LAYERS, 0)

    @pytest.mark.parametrize("why", ["another type", "nothing to keep"])
    def test_a_rank_whose_input_differs_still_votes(self, why):
        initialize_model_parallel(expert_model_parallel_size=2)
        mega_adapt.configure(activation_memory_mib="inf")
        wanted, model = Model(**MOE).step(), Model(**MOE, **FULL)
        with contextlib.ExitStack() as on_one_rank:
            if dist.get_rank() == 0 and why == "another type":
                model.gpt.decoder.register_forward_pre_hook(_marking, with_kwargs=True)
            elif dist.get_rank() == 0:
                on_one_rank.enter_context(
                    mock.patch.object(passes, "_why_nothing_is_kept", return_value=why)
                )
            assert_same(model.step(), wanted)
        stocks, least = 6, 3  # the first checkpoint's output is a plain tensor again
        first = least if HAS_TE else stocks  # Transformer Engine's norm gives the experts one too
        wanted = first + least if why == "another type" else 2 * stocks
        assert model.calls["all_to_all_single"] == wanted

    def test_a_hook_between_the_passes_is_an_error_and_no_hang(self):
        initialize_model_parallel(2)
        model = Model(**FULL)
        last = model.gpt.decoder.layers[-1].mlp.linear_fc2
        with pytest.raises(mega_adapt.PatchError, match="between its forward and its backward"):
            model.step(lambda: last.register_forward_hook(lambda *_: None))
