"""The trainers' own adapter classes, fused and as they are. test_parity.py has float64."""

from tests_extend.commons import forget_what_ran, initialize_model_parallel

# isort: split
import functools
from types import MethodType
from unittest import mock

import mega_adapt
import pytest
import torch
import torch.distributed as dist
from mega_adapt.ops.linear.adapter import AdapterCall
from mega_adapt.ops.moe.adapters import ExpertAdapters
from mega_adapt.patches.upstream_fixes import overlapped_adapter

from benchmarks.harness import lora
from tests_extend.harness.machine import DEVICE
from tests_extend.support.adapters import require_adapters
from tests_extend.support.recomputing import FULL, LAYERS, MOE, Marked, Model, assert_same
from tests_extend.support.reference import counting
from tests_extend.unit_tests.common import DistributedTest

FORMS = "bridge", "swift"
require_adapters(*FORMS)


def adapted(form, dropout=0.0, **options):
    return Model(edit=functools.partial(lora.adapt, form=form, rank=4, dropout=dropout), **options)


def as_the_trainer_would(model):
    mega_adapt.configure(disable="lora,layers,moe,recompute")
    figures = model.step()
    mega_adapt.configure(disable="")
    return figures


def check(model, dense, experts=0):
    """So many adapters must have been fused in a forward pass."""
    wanted = as_the_trainer_would(model)
    forget_what_ran()
    with counting(AdapterCall, ["forward"]) as one, counting(ExpertAdapters, ["stacked"]) as many:
        model.forward()
    reasons = [row.reason for row in mega_adapt.status() if row.reason]
    assert (one["forward"], many["stacked"]) == (dense, experts), reasons
    assert_same(found := model.step(), wanted)
    return found


FUSION = {"gradient_accumulation_fusion": True}


class TestOneRank(DistributedTest):
    world_size = 1

    @pytest.mark.parametrize("dropout", [0.0, 0.2])
    @pytest.mark.parametrize("form", FORMS)
    @pytest.mark.slow_but("bridge-0.2", "swift-0.0")
    def test_dense_layers(self, form, dropout):
        initialize_model_parallel()
        check(model := adapted(form, dropout, add_qkv_bias=True, **FULL), 4 * LAYERS)
        assert model.calls["linear"] <= 3 * LAYERS

    @pytest.mark.parametrize("dropout", [0.0, 0.2])
    @pytest.mark.parametrize("form", [*FORMS, "bridge-each"])
    @pytest.mark.slow_but("bridge-0.0", "swift-0.2")
    def test_experts(self, form, dropout):
        initialize_model_parallel()
        shared = {"moe_shared_expert_intermediate_size": 16}
        check(adapted(form, dropout, **MOE, **FULL, **shared), 4 * LAYERS, 2 * LAYERS)

    @pytest.mark.slow
    def test_the_local_spec_and_verify(self):
        initialize_model_parallel()
        model = adapted("bridge", te_spec=False, **MOE | {"moe_grouped_gemm": False})
        check(model, 2 * LAYERS, 2 * LAYERS)
        mega_adapt.configure(verify=1)
        model.step()
        assert {"lora", "moe"} <= {row.feature for row in mega_adapt.status() if row.verified}

    @pytest.mark.parametrize("form", FORMS)
    @pytest.mark.slow_but("swift")
    def test_adapters_that_are_off_or_merged(self, form):
        initialize_model_parallel()
        model = adapted(form, **MOE)
        wrappers = [each for each in model.gpt.modules() if "lora" in type(each).__name__.lower()]

        def losses(*actions):
            for action, *arguments in actions:
                for each in wrappers:
                    getattr(each, action)(*arguments)
            with torch.no_grad():
                ours = model.forward()
                with mega_adapt.stock():
                    torch.testing.assert_close(ours, model.forward(), rtol=1e-4, atol=1e-4)
            return ours

        on, swifts = losses(), form == "swift"
        off = losses(("enable_adapters", False) if swifts else ("disable_adapter_layers",))
        assert (on - off).abs().max() > 0.1
        if swifts:
            near = functools.partial(torch.testing.assert_close, rtol=1e-4, atol=1e-4)
            near(losses(("enable_adapters", True), ("merge",)), on)
            near(losses(("enable_adapters", False)), off)  # which unmerges
            near(losses(("enable_adapters", True)), on)

    @pytest.mark.parametrize(
        ("where", "left"),
        [("", 0), ("to_wrap", 1), ("adapter", 1), ("adapter.linear_in", 1), ("adapter.dropout", 1)],
    )
    @pytest.mark.slow_but("to_wrap-1")
    def test_a_hook_costs_at_most_its_own_layer(self, where, left):
        initialize_model_parallel()
        model = adapted("bridge", **FULL)
        module = model.gpt.decoder.layers[0].mlp.linear_fc2.get_submodule(where)
        module.register_forward_pre_hook(lambda _, args: (1.5 * args[0],))
        check(model, 4 * LAYERS - left)

    @pytest.mark.slow
    @pytest.mark.parametrize("changed", [None, "forward", "forward_origin"])
    def test_ms_swifts_forward_on_each_factor_is_fused_and_no_other(self, changed):
        mover = pytest.importorskip("swift.tuners.peft").keep_device_forward
        initialize_model_parallel()
        model = adapted("swift", **MOE)
        for name, each in model.gpt.named_modules():
            if name.endswith(("lora_A.default", "lora_B.default")):
                each.forward_origin, each.forward = each.forward, MethodType(mover, each)
        if changed:
            factor = model.gpt.decoder.layers[0].self_attention.linear_proj.lora_A["default"]
            before = getattr(factor, changed)
            setattr(factor, changed, MethodType(lambda _, x: before(1.5 * x), factor))
        check(model, 2 * LAYERS - bool(changed), 2 * LAYERS)

    def test_a_variant_runs_its_own_code_with_the_reason(self):
        initialize_model_parallel()
        model = adapted("bridge", **MOE)
        layer = model.gpt.decoder.layers[0]
        for wrapper in layer.self_attention.linear_qkv, layer.mlp.experts.linear_fc1:
            wrapper.adapter.activation = torch.nn.Tanh()
        check(model, 2 * LAYERS - 1, 2 * LAYERS - 2)
        reasons = {row.feature for row in mega_adapt.status() if "has an activation" in row.reason}
        assert {"lora", "moe"} <= reasons

    @pytest.mark.slow
    def test_a_step_may_mix_our_microbatches_with_the_trainers(self):
        initialize_model_parallel()
        model = adapted("swift", **MOE, **FUSION)
        wanted = [name for name, each in model.gpt.named_parameters() if each.requires_grad]
        with model.ddp.no_sync():
            with mega_adapt.stock():
                model.forward(is_first=False).sum().backward()
            first = {n: w.main_grad.clone() for n, w in model.gpt.named_parameters() if n in wanted}
            model.forward(is_first=False).sum().backward()
        both = {n: w.main_grad / 2 for n, w in model.gpt.named_parameters() if n in wanted}
        assert_same(both, first)


class TestTwoRanks(DistributedTest):
    @pytest.mark.parametrize("by_tokens", [False, True])
    @pytest.mark.parametrize("form", FORMS)
    @pytest.mark.slow_but("swift-True")
    def test_tensor_parallelism_also_with_a_hook_on_one_rank(self, form, by_tokens):
        initialize_model_parallel(2)
        model = adapted(form, sequence_parallel=by_tokens, **FULL)
        check(model, 4 * LAYERS)
        if dist.get_rank() == 0:
            layer = model.gpt.decoder.layers[0]
            next(layer.mlp.linear_fc1.children()).register_forward_hook(lambda *_: None)
            layer.self_attention.linear_proj.register_forward_hook(lambda *_: None)
        check(model, 4 * LAYERS - 1)

    def test_an_input_that_one_rank_cannot_fuse_is_an_error_and_no_hang(self):
        initialize_model_parallel(2)
        model = adapted("bridge")
        model.forward()
        wrapper = model.gpt.decoder.layers[0].mlp.linear_fc2
        with pytest.raises(mega_adapt.PatchError, match="expect to fuse an adapter, but a tensor"):
            wrapper(torch.ones(2, 2, 32, device=DEVICE).as_subclass(Marked))

    @pytest.mark.slow
    def test_what_no_rank_can_fuse_is_the_trainers(self):
        initialize_model_parallel(2)
        model = adapted("bridge", sequence_parallel=False)
        with torch.autocast(DEVICE, torch.bfloat16), counting(AdapterCall, ["forward"]) as calls:
            assert model.forward().isfinite().all()
        assert not calls["forward"]

    @pytest.mark.parametrize("form", FORMS)
    @pytest.mark.slow_but("bridge")
    def test_overlapping_a_shared_expert_changes_nothing(self, form):
        initialize_model_parallel(2, expert_tensor_parallel_size=1)
        options = MOE | {"moe_shared_expert_intermediate_size": 16}
        model = adapted(form, moe_shared_expert_overlap=True, **options)
        assert_same(model.step(), adapted(form, **options).step())
        if form == "bridge":
            with (
                mock.patch.object(overlapped_adapter, "_FAULTY", ()),  # as a later release is
                pytest.raises(mega_adapt.PatchError, match="Turn moe_shared_expert_overlap off"),
            ):
                model.forward()

    @pytest.mark.parametrize("form", [*FORMS, "bridge-each"])
    @pytest.mark.slow_but("bridge")
    def test_expert_parallelism_also_with_a_hook_on_one_rank(self, form):
        initialize_model_parallel(expert_model_parallel_size=2)
        model = adapted(form, **MOE, **FULL)
        check(model, 2 * LAYERS, 2 * LAYERS)
        if is_hooked := dist.get_rank() == 0:
            model.gpt.decoder.layers[0].mlp.experts.linear_fc1.register_forward_hook(
                lambda *_: None
            )
        check(model, 2 * LAYERS, 2 * LAYERS - 2 * is_hooked)

    @pytest.mark.slow
    def test_the_ranks_copies_of_one_adapter_for_all_experts_stay_equal(self):
        initialize_model_parallel(expert_model_parallel_size=2)
        figures = adapted("bridge", **MOE, **FUSION).step()
        mine = torch.cat([each.flatten() for name, each in figures.items() if "experts" in name])
        dist.all_gather(both := [torch.empty_like(mine), torch.empty_like(mine)], mine)
        assert mine.any()
        assert torch.equal(*both)

    @pytest.mark.parametrize("shards", [1, 2])
    @pytest.mark.slow
    def test_experts_beside_tensor_parallelism(self, shards):
        initialize_model_parallel(2, expert_tensor_parallel_size=shards)
        check(adapted("bridge", **MOE), 2 * LAYERS, 2 * LAYERS * (shards == 1))
