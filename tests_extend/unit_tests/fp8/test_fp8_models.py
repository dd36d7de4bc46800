"""Megatron's fp8 flags on whole models, where Transformer Engine is not installed."""

from tests_extend.commons import initialize_model_parallel, status_of

# isort: split
import contextlib
import os
import statistics
from unittest import mock

import mega_adapt
import pytest
import torch
import torch.distributed as dist
from mega_adapt.kernels.fp8 import in_torch, in_triton
from mega_adapt.ops import _fp8
from mega_adapt.patches.te_compat.linear_base import LinearBase
from megatron.core import dist_checkpointing, tensor_parallel

from benchmarks.harness import lora
from tests_extend.harness.machine import HAS_TE, ON_GPU
from tests_extend.harness.processes import HERE, run_code
from tests_extend.support import fp8
from tests_extend.support.adapters import require_adapters
from tests_extend.support.fp8_models import (
    BLOCKWISE,
    DELAYED,
    SAME,
    TENSORWISE,
    built,
    distance,
    hooked,
    replaying,
    step,
)
from tests_extend.support.gpt import tiny_config
from tests_extend.support.recomputing import FULL, LAYERS, MOE, Model, assert_same
from tests_extend.unit_tests.common import DistributedTest

pytestmark = pytest.mark.skipif(HAS_TE, reason="it is installed")

SELECTIVE = {"recompute_granularity": "selective"}
LATENT = {"multi_latent_attention": True, "qk_layernorm": True, "rope_type": "rope"}
LATENT |= dict.fromkeys(["q_lora_rank", "kv_lora_rank", "qk_head_dim", "v_head_dim"], 16)
LATENT |= {"qk_pos_emb_head_dim": 16}


def in_float64(recipe, **options):
    """A model without fp8, whose linear layers round as the recipe says."""
    by_block = recipe == BLOCKWISE
    rounding = _fp8.recipe_of(recipe["fp8"] == "hybrid", by_block, power_of_two=True)

    def _gemm(self, x, weight, bias, splits=False):
        if splits and self.sequence_parallel:
            x = tensor_parallel.gather_from_sequence_parallel_region(x, group=self.tp_group)
        elif splits:
            x = tensor_parallel.copy_to_tensor_model_parallel_region(x, self.tp_group)
        return fp8.linear(x.double(), weight.double(), rounding).float()

    with mock.patch.object(LinearBase, "_gemm", _gemm):
        return built(**options).step()


class TestOneRank(DistributedTest):
    world_size = 1

    @pytest.mark.parametrize(
        "recipe", [TENSORWISE, BLOCKWISE, DELAYED], ids=["tensorwise", "blockwise", "delayed"]
    )
    @pytest.mark.parametrize("kind", ["dense", "experts"])
    def test_every_gemm_of_the_layers_is_in_fp8_on_every_path(self, recipe, kind):
        initialize_model_parallel()
        os.environ["NVTE_FP8_CURRENT_SCALING_POWER_2_SCALES"] = "1"  # so one flip moves no scale
        options = {"packed": True} if kind == "dense" else replaying()
        (found, calls), (plain, none) = step(**recipe, **options), step(**options)
        assert calls == ((12 * LAYERS, 0) if kind == "dense" else (6 * LAYERS, 6 * LAYERS))
        assert none == (0, 0)
        right = in_float64(recipe, **options)
        assert distance(found, plain) < 1.2 * distance(right, plain)
        assert ON_GPU or distance(found, right) < SAME
        assert status_of("get_fp8_context").ran
        assert ("current scale" in status_of("get_fp8_context").reason) == (recipe == DELAYED)
        for ending in "linear_fc1", "linear_fc2", "linear_qkv", ".mlp":
            own, own_calls = step(hooked(ending), **recipe, **options)
            assert own_calls == calls, ending
            assert distance(own, found) < SAME, ending
        model = built(**recipe, **options)
        found, model.packed = step(**recipe | options | {"packed": False})[0], False
        with mega_adapt.stock():
            assert distance(model.step(), found) < SAME

    @pytest.mark.parametrize("name", ["quantization_padding", "quantization_unpadding"])
    def test_a_hook_on_the_padding_of_the_experts_runs(self, name):
        """The padding is a module with Transformer Engine, or where a user has put one there."""
        initialize_model_parallel()
        options, seen = replaying() | BLOCKWISE | {"moe_grouped_gemm": True}, []

        def edit(gpt):
            for layer in gpt.decoder.layers:
                module = torch.nn.Module()
                module.forward = getattr(layer.mlp.experts, name)
                module.register_forward_hook(lambda hooked, *_: seen.append(hooked))
                setattr(layer.mlp.experts, name, module)

        (found, calls), (plain, plain_calls) = step(edit, **options), step(**options)
        assert len(set(seen)) == LAYERS
        assert calls == plain_calls
        assert distance(found, plain) < SAME

    @pytest.mark.parametrize("recipe", [BLOCKWISE, DELAYED], ids=["blockwise", "delayed"])
    @pytest.mark.parametrize(
        ("model", "recomputation"),
        [
            ({}, FULL),
            ({"bf16": True, "params_dtype": torch.bfloat16}, FULL),
            ({}, FULL | {"recompute_method": "block"}),
            (MOE, FULL),
            ({"mtp_num_layers": 1}, FULL),
            ({}, SELECTIVE | {"recompute_modules": ["mlp", "core_attn"]}),
            (MOE, SELECTIVE | {"recompute_modules": ["moe"]}),
            (LATENT, SELECTIVE | {"recompute_modules": ["mla_up_proj"]}),
        ],
        ids=["full", "bf16", "block", "experts", "mtp", "mlp", "moe", "latent"],
    )
    def test_recomputation_changes_no_gradient(self, recipe, model, recomputation):
        initialize_model_parallel()
        wanted, _ = step(**recipe, **model)
        for room in None, "inf":
            mega_adapt.configure(activation_memory_mib=room)
            assert_same(step(**recipe, **model, **recomputation)[0], wanted, 2e-3)
        if recomputation == FULL:
            assert status_of("checkpoint", "recompute").ran

    @pytest.mark.parametrize(
        "model",
        [MOE | {"moe_shared_expert_intermediate_size": 32}, LATENT],
        ids=["experts", "latent"],
    )
    def test_norms_and_activations_may_be_recomputed_alone(self, model):
        initialize_model_parallel()
        modules = ["layernorm", *["moe_act", "shared_experts"] * (model != LATENT)]
        found, _ = step(**BLOCKWISE, **model, **SELECTIVE, recompute_modules=modules)
        assert distance(found, step(**BLOCKWISE, **model)[0]) < SAME

    def test_the_first_layer_may_stay_in_16_bits(self):
        initialize_model_parallel()
        ends = {"first_last_layers_bf16": True, "num_layers_at_end_in_bf16": 0}
        found, calls = step(**TENSORWISE, **ends)
        assert calls == (12 * (LAYERS - 1), 0)
        assert_same(step(**TENSORWISE, **ends, **FULL)[0], found, 2e-3)

    @pytest.mark.parametrize("model", [{}, replaying()], ids=["dense", "experts"])
    def test_adapters_train_on_frozen_weights_in_fp8(self, model):
        initialize_model_parallel()
        require_adapters("bridge")

        def adapted(gpt):
            lora.adapt(gpt, "bridge", 8)

        found, calls = step(adapted, **BLOCKWISE, **model)
        assert calls == ((4 * LAYERS, 4 * LAYERS) if model else (8 * LAYERS, 0))
        assert status_of("LoRALinear.forward").ran
        assert 0.01 < distance(found, step(adapted, **model)[0]) < 0.15
        assert_same(step(adapted, **BLOCKWISE, **model, **FULL)[0], found, 2e-3)

    def test_verify_passes_it_and_stops_a_wrong_gemm(self):
        initialize_model_parallel()
        mega_adapt.configure(verify=1)
        step(**TENSORWISE, **replaying())
        assert "results within" in status_of("get_fp8_context").verified
        kernels = in_triton if ON_GPU else in_torch
        real = kernels.gemm
        with (
            mock.patch.object(kernels, "gemm", lambda *a: (real(*a), a[2].mul_(1.5))),
            pytest.raises(mega_adapt.PatchError, match="verify stopped"),
        ):
            step(**TENSORWISE)

    def test_checkpoints_pass_between_fp8_and_16_bits(self, tmp_path):
        initialize_model_parallel()
        saver, loader = built(**MOE), built(**MOE, **BLOCKWISE)
        wanted = loader.step()
        for weight in loader.gpt.parameters():
            weight.data.mul_(0.5)
        loader.step()  # so that it holds casts of other weights
        dist_checkpointing.save(saver.gpt.sharded_state_dict(), tmp_path)
        loader.gpt.load_state_dict(
            dist_checkpointing.load(loader.gpt.sharded_state_dict(), tmp_path)
        )
        assert_same(loader.step(), wanted)
        saver.gpt.load_state_dict(loader.gpt.state_dict())

    def test_what_we_lack_is_refused_by_name(self):
        initialize_model_parallel()
        for options, name in [
            ({"fp8_recipe": "mxfp8"}, "--fp8-recipe mxfp8"),
            ({"fp8_param": True}, "--fp8-param-gather"),
            ({"fp8_dot_product_attention": True}, "fp8_dot_product_attention"),
            ({"fp8_wgrad": False}, "fp8_wgrad"),
            ({"cuda_graph_impl": "local"}, "cuda_graph_impl"),
            ({"fp8": None, "fp4": "e2m1"}, "--fp4-format"),
        ]:
            with pytest.raises(ValueError, match=name):
                tiny_config(**TENSORWISE | options)
        with pytest.raises(ValueError, match="local layer spec"):
            step(te_spec=False, **TENSORWISE)
        with pytest.raises(ValueError, match="multiples of 16"):
            step(**TENSORWISE, ffn_hidden_size=20)
        model = Model(**TENSORWISE)
        mega_adapt.configure(disable="fp8")
        for asking in model.step, lambda: tiny_config(**TENSORWISE):
            with pytest.raises(ValueError, match="the feature fp8 is off"):
                asking()

    @pytest.mark.parametrize(
        ("capability", "recipe", "advice"),
        [((8, 0), TENSORWISE, "Ada"), ((8, 9), BLOCKWISE, "tensorwise")],
    )
    def test_a_gpu_that_lacks_the_recipe_is_refused(self, capability, recipe, advice):
        initialize_model_parallel()
        model = Model(**recipe)
        _fp8.why_not_on_this_gpu.cache_clear()
        card = {"get_device_capability": lambda: capability, "get_device_name": lambda: "a card"}
        with contextlib.ExitStack() as stack:
            stack.callback(_fp8.why_not_on_this_gpu.cache_clear)
            with mock.patch.multiple(torch.cuda, is_available=lambda: True, **card):
                _fp8.why_not_on_this_gpu(recipe == BLOCKWISE)
            with pytest.raises(ValueError, match=f"cannot run here.*{advice}"):
                model.step()


LAYOUTS = {
    "tensor": ({"tensor_model_parallel_size": 2}, {"sequence_parallel": False}),
    "sequence": ({"tensor_model_parallel_size": 2}, {}),
    "experts": ({"expert_model_parallel_size": 2}, replaying()),
    "split-experts": ({"tensor_model_parallel_size": 2}, replaying()),
}


class TestTwoRanks(DistributedTest):
    @pytest.mark.parametrize("name", LAYOUTS)
    def test_a_rank_may_call_its_modules_or_recompute_them(self, name):
        layout, options = LAYOUTS[name]
        initialize_model_parallel(**layout)
        found, calls = step(**BLOCKWISE, **options)
        assert sum(calls) == 12 * LAYERS
        right, plain = in_float64(BLOCKWISE, **options), step(**options)[0]
        assert 0.01 < distance(found, plain) < min(0.15, 1.2 * distance(right, plain))
        if not ON_GPU:  # on one input in a few, a last bit rounds some value the other way
            others = [options | {"vocabulary": size} for size in (80, 96)]
            pairs = [(step(**BLOCKWISE, **it)[0], in_float64(BLOCKWISE, **it)) for it in others]
            assert statistics.median(distance(*pair) for pair in [(found, right), *pairs]) < 1e-6
        edit = hooked(("linear_fc1", "linear_proj")) if dist.get_rank() else None
        assert distance(step(edit, **BLOCKWISE, **options)[0], found) < SAME
        assert_same(step(**BLOCKWISE, **options, **FULL)[0], found, 2e-3)

    def test_adapters_run_in_shards_and_no_layer_leaves_its_context(self):
        initialize_model_parallel(2)
        require_adapters("bridge")

        def adapted(gpt):
            lora.adapt(gpt, "bridge", 8)

        found, calls = step(adapted, **TENSORWISE)
        assert calls == (8 * LAYERS, 0)
        assert status_of("LoRALinear.forward").ran
        assert not status_of("get_fp8_context").reason
        assert 0.01 < distance(found, step(adapted)[0]) < 0.15


def test_a_patch_beneath_ours_is_an_error():
    code = """
        import pytest
        from megatron.core import fp8_utils
        from megatron.core.extensions import transformer_engine as extension

        def patch(module, name):
            original = getattr(module, name)
            setattr(module, name, lambda *given: original(*given))

        patch(fp8_utils, "get_fp8_context")
        patch(extension, "te_checkpoint")
        import mega_adapt
        from tests_extend.support.gpt import tiny_config

        with pytest.raises(mega_adapt.PatchError, match="get_fp8_context was replaced by __main__"):
            fp8_utils.get_fp8_context(tiny_config(fp8="hybrid"))
        with pytest.raises(mega_adapt.PatchError, match="te_checkpoint was replaced by __main__"):
            extension.te_checkpoint(print, False, None, None)
    """
    run_code(code, **HERE)
