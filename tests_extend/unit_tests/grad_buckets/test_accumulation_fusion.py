"""`gradient_accumulation_fusion` without Apex, in a real GPTModel under DDP."""

import contextlib
import importlib.util
import sys

import mega_adapt
import pytest
import torch
from megatron.core import parallel_state, tensor_parallel, utils
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.module import Float16Module

from tests_extend.commons import initialize_model_parallel, status_of
from tests_extend.support.buckets import Observed, assert_sum, random_gradient
from tests_extend.support.models import batch, small_gpt
from tests_extend.unit_tests.common import DistributedTest

EXTENSION = "fused_weight_gradient_mlp_cuda"
pytestmark = pytest.mark.skipif(bool(importlib.util.find_spec(EXTENSION)), reason="Apex is here")


def gradients_after_two_steps(fused, tied, dtype, in_fp32):
    half = dtype == torch.bfloat16
    model = small_gpt(tied=tied, gradient_accumulation_fusion=fused, bf16=half, params_dtype=dtype)
    options = DistributedDataParallelConfig(
        grad_reduce_in_fp32=in_fp32, overlap_grad_reduce=True, bucket_size=500
    )
    ddp = DistributedDataParallel(
        model.config, options, Float16Module(model.config, model) if half else model
    )
    inputs, labels = batch()
    labels = labels.roll(parallel_state.get_data_parallel_rank(), 1)
    for _ in range(2):
        ddp.zero_grad_buffer()
        with Observed() as seen:
            for shift, block in enumerate([ddp.no_sync(), contextlib.nullcontext()]):
                with block:
                    ddp(**inputs, labels=labels.roll(shift, 0)).mean().backward()
        ddp.finish_grad_sync()
    gradients = {name: weight.main_grad.float() for name, weight in model.named_parameters()}
    return gradients, seen.operators.count("add_")


class TestInAModel(DistributedTest):
    world_size = 4

    @pytest.mark.parametrize(
        ("tied", "dtype", "in_fp32", "tolerance"),
        [
            (False, torch.float32, True, 1e-5),
            (True, torch.bfloat16, True, 2**-8),  # stock rounds each GEMM to bf16
            (False, torch.bfloat16, False, 2**-7),
        ],
    )
    def test_weight_gradients_go_straight_into_the_bucket(self, tied, dtype, in_fp32, tolerance):
        initialize_model_parallel(2)
        unfused, unfused_additions = gradients_after_two_steps(False, tied, dtype, in_fp32)
        assert not status_of("ColumnParallelLinear.__init__").ran
        fused, additions = gradients_after_two_steps(True, tied, dtype, in_fp32)
        for name, wanted in unfused.items():
            assert (fused[name] - wanted).norm() <= tolerance * wanted.norm(), name
        # A layer has four matrices. A tied head still adds the embedding's gradient.
        assert unfused_additions - additions == 2 * (4 + (not tied))
        assert status_of("ColumnParallelLinear.__init__").ran
        assert EXTENSION not in sys.modules


class TestAlone(DistributedTest):
    world_size = 1

    def test_deferred_embedding_gradients_are_drained(self):
        initialize_model_parallel()
        config = TransformerConfig(
            num_layers=1, hidden_size=8, num_attention_heads=1, gradient_accumulation_fusion=True
        )
        inputs = [random_gradient((1, 1, 8), torch.bfloat16, "in", index) for index in range(3)]
        outputs = [random_gradient((1, 1, 6), torch.bfloat16, "out", index) for index in range(3)]
        pairs = zip(outputs, inputs, strict=True)
        terms = [torch.outer(*(side.flatten().double() for side in pair)) for pair in pairs]
        weight = torch.nn.Parameter(inputs[0].new_zeros(6, 8))
        weight.main_grad = torch.zeros_like(weight, dtype=torch.float32)
        ranks = parallel_state.get_tensor_model_parallel_group()
        utils.drain_embedding_wgrad_compute(config, inputs, outputs, weight, ranks)
        assert_sum(weight.main_grad, terms, 1)
        assert status_of("drain_embedding_wgrad_compute").ran
        assert EXTENSION not in sys.modules

    def test_stock_still_asks_for_apex(self):
        initialize_model_parallel()
        config = TransformerConfig(
            num_layers=1, hidden_size=8, num_attention_heads=1, gradient_accumulation_fusion=True
        )

        def build():
            return tensor_parallel.ColumnParallelLinear(
                8, 8, config=config, init_method=config.init_method
            )

        assert build().gradient_accumulation_fusion
        with mega_adapt.stock(), pytest.raises(RuntimeError, match="APEX"):
            build()
