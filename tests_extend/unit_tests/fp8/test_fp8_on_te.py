"""Megatron's fp8 flags on whole models of Transformer Engine's layers."""

from tests_extend.commons import initialize_model_parallel, status_of

# isort: split
import functools
from unittest import mock

import mega_adapt
import pytest
import torch
from mega_adapt.kernels.fp8 import in_triton

from benchmarks.harness import lora
from tests_extend.harness.machine import HAS_TE
from tests_extend.support import fp8_models
from tests_extend.support.adapters import require_adapters
from tests_extend.support.fp8_models import (
    BLOCKWISE,
    DELAYED,
    SAME,
    TENSORWISE,
    distance,
    hooked,
    replaying,
)
from tests_extend.support.recomputing import FULL, LAYERS
from tests_extend.support.reference import counting
from tests_extend.unit_tests.common import DistributedTest

pytestmark = pytest.mark.skipif(not HAS_TE, reason="needs Transformer Engine and a GPU")

BF16 = {"bf16": True, "params_dtype": torch.bfloat16, "hidden_size": 128, "length": 64}
built, step = (functools.partial(each, **BF16) for each in (fp8_models.built, fp8_models.step))
RECIPES = pytest.mark.parametrize("recipe", [TENSORWISE, BLOCKWISE], ids=["tensor", "block"])


def assert_as_near_as_its(found, edit=None, **options):
    """To the same model in fp32."""
    with mega_adapt.stock():
        its, calls = step(edit, **options)
        right = step(edit, **options | {"fp8": None, "bf16": False, "params_dtype": torch.float32})
    assert calls == (0, 0)
    ours, theirs = distance(found, right[0]), distance(its, right[0])
    print(f"errors of a model in fp8: ours {ours:.4f}, Transformer Engine's {theirs:.4f}")
    assert 0.01 < ours < 1.1 * theirs


class TestOneRank(DistributedTest):
    world_size = 1

    @RECIPES
    @pytest.mark.parametrize(
        ("options", "due"),
        [({}, (12, 0)), (FULL, (16, 0)), (replaying(), (6, 6))],
        ids=["dense", "recomputed", "experts"],
    )
    def test_every_gemm_of_the_layers_is_ours(self, recipe, options, due):
        initialize_model_parallel()
        found, calls = step(**recipe, **options)
        assert calls == (due[0] * LAYERS, due[1] * LAYERS)
        assert status_of("get_fp8_context").ran
        assert_as_near_as_its(found, **recipe, **options)

    @RECIPES
    def test_a_hooked_layer_is_its_own_and_a_first_one_may_stay_in_16_bits(self, recipe):
        initialize_model_parallel()
        ends = {"first_last_layers_bf16": True, "num_layers_at_end_in_bf16": 0}
        for edit, options, due in (
            (hooked("linear_fc1"), {}, 9 * LAYERS),
            (hooked("linear_fc2"), {}, 9 * LAYERS),
            (None, ends, 12 * (LAYERS - 1)),
        ):
            found, calls = step(edit, **recipe, **options)
            assert calls == (due, 0)
            assert_as_near_as_its(found, edit, **recipe, **options)

    def test_its_steps_and_ours_take_turns_and_neither_uses_an_old_cast(self):
        initialize_model_parallel()
        model, kept = built(**TENSORWISE), []
        for turn in range(4):
            for weight in model.gpt.decoder.parameters():
                weight.data.neg_()
            model.gpt.set_is_first_microbatch()
            with counting(in_triton, ["gemm"]) as calls:
                if turn == 0:
                    with mega_adapt.stock():
                        model.step()
                else:
                    model.step()
            assert calls["gemm"] == (12 * LAYERS if turn else 0)
            with mega_adapt.stock():  # a second microbatch, which would use its cached casts
                its = model.step()
            kept.append(its)
            assert distance(model.step(), its) < 3 * SAME
        assert distance(kept[0], kept[2]) < 1e-2 < 1 < distance(kept[0], kept[1])

    def test_adapters_train_beside_its_frozen_weights(self):
        initialize_model_parallel()
        require_adapters("bridge")

        def adapted(gpt):
            lora.adapt(gpt, "bridge", 16)

        found, calls = step(adapted, **BLOCKWISE)
        assert calls == (8 * LAYERS, 0)
        assert_as_near_as_its(found, adapted, **BLOCKWISE)

    def test_a_history_of_scales_or_a_patched_quantizer_leaves_the_layers_to_it(self):
        from transformer_engine.pytorch import Float8BlockQuantizer

        initialize_model_parallel()
        assert step(**DELAYED)[1] == (0, 0)
        assert "keeps the scales" in status_of("TransformerLayer._forward_mlp").reason
        real = Float8BlockQuantizer.quantize_impl
        with mock.patch.object(Float8BlockQuantizer, "quantize_impl", lambda *given: real(*given)):
            assert step(**BLOCKWISE, **replaying())[1] == (0, 0)


class TestTwoRanks(DistributedTest):
    @RECIPES
    def test_tensor_parallel_layers_stay_its_own(self, recipe):
        initialize_model_parallel(2)
        assert step(**recipe, length=128)[1] == (0, 0)
        assert "collectives of its own" in status_of("TransformerLayer._forward_mlp").reason
