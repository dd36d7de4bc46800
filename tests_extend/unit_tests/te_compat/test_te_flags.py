"""Flags that assume Transformer Engine, where it is not installed. None changes the arithmetic."""

import dataclasses
import inspect

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from megatron.core import tensor_parallel
from megatron.core.extensions import transformer_engine
from megatron.core.models.gpt import GPTModel, gpt_layer_specs
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer import MLATransformerConfig, TransformerConfig

from tests_extend.commons import initialize_model_parallel, status_of
from tests_extend.harness.machine import DEVICE
from tests_extend.support.gpt import LLAMA
from tests_extend.support.spec_models import MOE, assert_alike, build, config_of, loss_and_gradients
from tests_extend.unit_tests.common import DistributedTest

pytestmark = pytest.mark.skipif(transformer_engine.HAVE_TE, reason="it is installed")

FIELDS = {field.name for field in dataclasses.fields(MLATransformerConfig)}
SMALL = {"num_layers": 1, "hidden_size": 16, "num_attention_heads": 2, "init_method_std": 0.5}
SMALL |= {"hidden_dropout": 0.0, "attention_dropout": 0.0}


def model_of(config, **spec_options):
    spec = gpt_layer_specs.get_gpt_layer_with_transformer_engine_spec(**spec_options)
    return GPTModel(config, spec, 32, 32, position_embedding_type="rope")


def assert_mlp_computes(mlp, activation):
    x = torch.randn(5, 2, 16, device=DEVICE)
    first, second = mlp.linear_fc1.weight.double(), mlp.linear_fc2.weight.double()
    inner = F.layer_norm(x.double(), (16,)) @ first.T
    gate, up = inner.chunk(2, -1) if mlp.config.gated_linear_unit else (inner, 1)
    expected = (activation(gate) * up) @ second.T
    assert (mlp(x)[0] - expected).norm() < 2e-6 * expected.norm()


def tanh_gelu(x):
    return F.gelu(x, approximate="tanh")


class TestOneRank(DistributedTest):
    world_size = 1

    @pytest.mark.parametrize("gated", [False, True])
    def test_transformer_engines_gelu_is_the_tanh_formula(self, gated):
        config = TransformerConfig(**SMALL, use_te_activation_func=True, gated_linear_unit=gated)
        assert_mlp_computes(build(config).module.decoder.layers[0].mlp, tanh_gelu)

        options = MOE | {"moe_grouped_gemm": True, "add_bias_linear": False}
        experts = build(dataclasses.replace(config, **options))
        options |= {"use_te_activation_func": False, "activation_func": tanh_gelu}
        expected = build(dataclasses.replace(config, **options))
        assert_alike(loss_and_gradients(experts), loss_and_gradients(expected), 1e-6, "experts")

    def test_the_op_fuser_is_served_unless_its_gelu_would_differ(self):
        initialize_model_parallel()
        config = TransformerConfig(**SMALL, activation_func=F.silu, gated_linear_unit=True)
        assert_mlp_computes(model_of(config, use_te_op_fuser=True).decoder.layers[0].mlp, F.silu)
        config = TransformerConfig(**SMALL, bias_activation_fusion=True)
        assert_mlp_computes(model_of(config, use_te_op_fuser=True).decoder.layers[0].mlp, tanh_gelu)
        with pytest.raises(ValueError, match=r"use_te_op_fuser.* tanh"):
            model_of(TransformerConfig(**SMALL), use_te_op_fuser=True)
        if "use_transformer_engine_op_fuser" in FIELDS:
            with pytest.raises(ValueError, match=r"use_transformer_engine_op_fuser.* tanh"):
                TransformerConfig(**SMALL, use_transformer_engine_op_fuser=True)

    def test_kernels_that_are_chosen_late_are_served_too(self):
        config = TransformerConfig(**SMALL, **LLAMA, **MOE, moe_grouped_gemm=True)
        model = build(config).module
        tokens = torch.arange(8, device=DEVICE)[None]
        documents = [model(part, part - part[0, 0], None) for part in tokens.split([3, 5], 1)]
        expected = torch.cat(documents, 1)

        late = {"apply_rope_fusion", "fused_single_qkv_rope", "fused_residual_rmsnorm"}
        late |= {"moe_permute_fusion", "moe_router_fusion", "use_te_activation_func"}
        for flag in late & FIELDS:
            setattr(config, flag, True)
        model.decoder.layers[0].mlp.experts.register_forward_hook(lambda *_: None)  # stock's path
        offsets = torch.tensor([0, 3, 8], dtype=torch.int32, device=DEVICE)
        packing = PackedSeqParams("thd", offsets, offsets, max_seqlen_q=5, max_seqlen_kv=5)
        found = model(tokens, tokens, None, packed_seq_params=packing)
        torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)
        weight = model.decoder.layers[0].self_attention.linear_qkv.weight
        gradients = [torch.autograd.grad(it.square().mean(), weight) for it in (found, expected)]
        torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-4)
        reason = status_of("TransformerConfig.__post_init__", "layers").reason
        assert all(f"{flag} is served by" in reason for flag in late & FIELDS)

    def test_a_flag_that_is_set_late_is_refused_once_a_stand_in_would_ignore_it(self):
        initialize_model_parallel()
        config = TransformerConfig(**SMALL)
        config.delay_wgrad_compute = True
        with pytest.raises(ValueError, match="--delay-wgrad-compute"):
            model_of(config)
        config.delay_wgrad_compute = False
        model_of(config)
        with pytest.raises(ValueError, match="--fp4-format"):
            config.fp4 = "e2m1"

    @pytest.mark.skipif(
        "logit_dtype" not in inspect.signature(GPTModel.__init__).parameters, reason="no such flag"
    )
    def test_fp32_logits_of_a_bf16_layer_are_not_rounded(self):
        initialize_model_parallel()
        config = TransformerConfig(**SMALL, bf16=True, params_dtype=torch.bfloat16)
        layer = tensor_parallel.ColumnParallelLinear(
            16, 32, config=config, init_method=config.init_method, output_dtype=torch.float32
        )
        layer.bias.data.normal_()
        x = torch.randn(5, 2, 16, device=DEVICE).bfloat16().requires_grad_()
        logits = layer(x)[0]
        expected = F.linear(x.double(), layer.weight.double(), layer.bias.double())
        torch.testing.assert_close(logits, expected.float())
        found, wanted = (torch.autograd.grad(it.mul_(2).sum(), x) for it in (logits, expected))
        torch.testing.assert_close(found, wanted)

    @pytest.mark.parametrize("fraction", [1.0, 0.5])
    def test_the_offloaded_optimizer_takes_adams_steps(self, fraction):
        model = build(config_of("bf16", te_spec=True))
        options = {"optimizer_cpu_offload": True, "use_precision_aware_optimizer": True}
        options |= {"bf16": True, "use_distributed_optimizer": True, "clip_grad": 0.0}
        options |= {"lr": 1e-2, "weight_decay": 0.0, "optimizer_offload_fraction": fraction}
        optimizer = get_megatron_optimizer(OptimizerConfig(**options), [model])
        weights = list(model.parameters())
        masters = [weight.detach().double() for weight in weights]
        adam = torch.optim.Adam(masters, lr=1e-2)
        for _ in range(2):
            optimizer.zero_grad()
            loss_and_gradients(model)
            for master, weight in zip(masters, weights, strict=True):
                master.grad = weight.main_grad.double()
            adam.step()
            optimizer.step()
            for master, weight in zip(masters, weights, strict=True):
                torch.testing.assert_close(weight.double(), master, rtol=2**-8, atol=1e-6)
        assert type(optimizer.chained_optimizers[0].optimizer).__name__ == "HybridDeviceOptimizer"


@pytest.mark.skipif("dynamic_context_parallel" not in FIELDS, reason="it has no such scheduler")
class TestPackingScheduler(DistributedTest):
    world_size = 2

    @pytest.mark.parametrize("dynamic", [False, True])
    def test_its_rows_train_as_the_documents_do_alone(self, dynamic):
        from megatron.core.datasets import data_schedule

        initialize_model_parallel()
        alone = model_of(TransformerConfig(**SMALL))
        draw, samples, expected = torch.Generator().manual_seed(0), [], 0
        for real, padded in (22, 24), (8, 8), (3, 4), (11, 12):  # the first needs both ranks
            tokens, labels = torch.randint(32, (2, padded), generator=draw).to(DEVICE)
            places = torch.arange(padded, device=DEVICE)
            lengths = torch.tensor([[real], [padded]], dtype=torch.int32, device=DEVICE)
            sample = {"tokens": tokens, "labels": labels, "position_ids": places}
            sample |= {"original_seq_len": lengths[0], "padded_seq_len": lengths[1]}
            samples.append(sample | {"loss_mask": (places < real).float()})
            inputs = tokens[None, :real], places[None, :real], None
            expected += alone(*inputs, labels=labels[None, :real]).sum()
        expected.backward()

        cp = 1 if dynamic else 2
        initialize_model_parallel(context_parallel_size=cp, dynamic_context_parallel=dynamic)
        options = {"dynamic_context_parallel": dynamic, "context_parallel_size": cp}
        options["sequence_packing_scheduler"] = None if dynamic else "dp_balanced"
        options |= {"max_seqlen_per_dp_cp_rank": 16, "calculate_per_token_loss": True}
        config = TransformerConfig(**SMALL, **options)
        model = model_of(config)
        model.load_state_dict(alone.state_dict())
        groups = ProcessGroupCollection.use_mpu_process_groups()
        own = samples[dist.get_rank() :: 2] if dynamic else samples
        rows, count, *_ = data_schedule.wrap_data_iterator(iter(own), config, len(own), groups)
        total, sizes = 0, set()
        for _ in range(count):
            tokens, labels, mask, _, places, packing, _ = (
                data_schedule.get_batch_on_this_rank_for_sequence_packing(
                    rows, dynamic_cp=dynamic, pg_collection=groups, config=config
                )
            )
            losses = model(tokens, places, None, labels=labels, packed_seq_params=packing)
            (losses * mask).sum().backward()
            total += (losses.detach() * mask).sum()
            sizes.add(packing.local_cp_size)
        assert sizes == ({1, 2} if dynamic else {None})
        found = [total, *(weight.grad for weight in model.parameters())]
        for each in found:
            dist.all_reduce(each)
        wanted = [expected, *(weight.grad for weight in alone.parameters())]
        torch.testing.assert_close(found, wanted, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("field", ["use_grouped_gemm_for_shared_expert", "cache_mla_latents"])
def test_a_flag_that_needs_its_modules_is_refused_by_name(field):
    if field not in FIELDS:
        pytest.skip("no such flag")
    with pytest.raises(ValueError, match=f"not installed.*{field}=True"):
        MLATransformerConfig(**SMALL, **{field: True})
