"""Gradients that stock gets wrong, against an unsplit float64 model."""

import contextlib
import inspect
import itertools
import textwrap
from unittest import mock

from tests_extend.commons import initialize_model_parallel, status_of

# isort: split
import mega_adapt
import pytest
import torch
import torch.nn.functional as F
from mega_adapt.patches.upstream_fixes import UPSTREAM_FIXES
from megatron.core import parallel_state, tensor_parallel
from megatron.core.fusions.fused_bias_geglu import weighted_bias_quick_geglu_impl
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer.identity_op import IdentityOp
from megatron.core.transformer.moe.moe_utils import router_gating_linear
from megatron.core.transformer.multi_latent_attention import MLASelfAttention
from torch.utils import cpp_extension

from tests_extend.harness.machine import DEVICE, HAS_TE
from tests_extend.support import upstream_models as models
from tests_extend.support.models import batch, small_gpt
from tests_extend.unit_tests.common import DistributedTest

VARIANTS = "megatron.core.transformer.experimental_attention_variant"
LATENT = {
    "multi_latent_attention": True,
    "rope_type": "rope",
    **{"kv_lora_rank": 16, "qk_head_dim": 16, "qk_pos_emb_head_dim": 8, "v_head_dim": 16},
}
MOE = {
    "num_moe_experts": 4,
    "moe_router_topk": 2,
    "moe_router_load_balancing_type": "none",
    "moe_token_dispatcher_type": "alltoall",
}
FULL = {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}


def ran(name):
    return status_of(name, "upstream_fixes").ran


def assert_right(config, te_spec=False, inside=contextlib.nullcontext, **options):
    """Each data-parallel rank has rows of its own."""
    ddp, whole = models.build(config, te_spec, **options)
    ranks = range(parallel_state.get_data_parallel_world_size())
    losses = [models.true_loss(whole, config, models.tokens_of(rank)) for rank in ranks]
    (sum(losses) / len(losses)).backward()
    rank = parallel_state.get_data_parallel_rank()
    with inside():
        loss = models.run(ddp, models.tokens_of(rank))
    assert loss == pytest.approx(losses[rank].item(), rel=models.TOLERANCE)
    models.assert_right_gradients(ddp, whole)
    return ddp, whole


class TestLatentAttention(DistributedTest):
    @pytest.mark.parametrize("te_spec", [False, True])
    def test_its_gradients_at_tp2(self, te_spec):
        initialize_model_parallel(2)
        for sequence_parallel, rank in itertools.product([False, True], [16, None]):
            options = {"sequence_parallel": sequence_parallel, "q_lora_rank": rank}
            options["qk_layernorm"] = rank is not None
            assert_right(models.config_of(**LATENT, **options), te_spec)
        assert ran("MLASelfAttention.get_query_key_value_tensors")
        assert ran("MLASelfAttention.__init__")

    def test_inside_stock_and_with_the_up_projection_recomputed(self):
        initialize_model_parallel(2)
        recomputed = {"recompute_granularity": "selective", "recompute_modules": ["mla_up_proj"]}
        config = models.config_of(**LATENT, q_lora_rank=16, **recomputed)
        assert_right(config, inside=mega_adapt.stock)

    def test_a_version_that_sums_the_rotary_key_itself_is_not_summed_twice(self):
        initialize_model_parallel(2)
        stock = inspect.unwrap(MLASelfAttention.get_query_key_value_tensors)
        summed = "tensor_parallel.copy_to_tensor_model_parallel_region(k_pos_emb), -2"
        source = textwrap.dedent(inspect.getsource(stock)).replace("k_pos_emb, -2", summed)
        exec(source, mended := dict(stock.__globals__))
        record = UPSTREAM_FIXES.record(f"MLASelfAttention.{stock.__name__}")
        patched = record.patch.wrapper(mended[stock.__name__], record)
        with mock.patch.object(MLASelfAttention, stock.__name__, patched):
            assert_right(models.config_of(**LATENT, q_lora_rank=16))

    def test_absorbed_attention_sums_it_too(self):
        absorbed = pytest.importorskip(f"{VARIANTS}.absorbed_mla")
        initialize_model_parallel(2)
        options = {"q_lora_rank": 16, "qk_layernorm": True, "transformer_impl": "local"}
        config = models.config_of(**LATENT, **options, sequence_parallel=True)
        spec = get_gpt_decoder_block_spec(config, False, "RMSNorm").layer_specs[0]
        parts = vars(spec.submodules.self_attention.submodules)
        parts |= {"core_attention": IdentityOp}
        parts |= dict.fromkeys(["linear_k_up_proj", "linear_v_up_proj"], parts["linear_q_up_proj"])
        fields = absorbed.AbsorbedMLASelfAttentionSubmodules.__dataclass_fields__
        parts = absorbed.AbsorbedMLASelfAttentionSubmodules(**{n: parts.get(n) for n in fields})
        groups = ProcessGroupCollection.use_mpu_process_groups()
        layer = absorbed.AbsorbedMLASelfAttention(config, parts, 1, pg_collection=groups).to(DEVICE)
        torch.manual_seed(0)
        weight, x, of_ranks = torch.randn(24, 32), torch.randn(16, 32), torch.randn(2, 16, 24)
        rank = torch.distributed.get_rank()
        layer.linear_kv_down_proj.weight.data.copy_(weight.chunk(2)[rank])
        key = layer.get_query_key_value_tensors(x.chunk(2)[rank][:, None].to(DEVICE))[1]
        key.view(16, 24).backward(of_ranks[rank].to(DEVICE))

        weight = weight.double().requires_grad_()
        latent, shared = (x.double() @ weight.T).split([16, 8], -1)
        shared = torch.cat([shared[:, ::2], shared[:, 1::2]], -1)[:, None]
        shared = models.rotate(shared, models.plain_angles(8))[:, 0]
        torch.cat([F.rms_norm(latent, (16,), eps=1e-5), shared], -1).backward(of_ranks.sum(0))
        found, true = layer.linear_kv_down_proj.weight.grad.cpu(), weight.grad.chunk(2)[rank]
        assert (found - true).norm() < models.TOLERANCE * true.norm()


class TestExperts(DistributedTest):
    timeout = 120

    @pytest.mark.parametrize(
        ("tp", "ep", "expert_tp"), [(2, 1, 1), (2, 2, 1), (1, 2, 1), (1, 1, 2), (2, 1, 2)]
    )
    @pytest.mark.slow_but("2-1-2", "1-2-1")
    def test_their_gradients_and_the_norm(self, tp, ep, expert_tp):
        sizes = {"expert_model_parallel_size": ep, "expert_tensor_parallel_size": expert_tp}
        initialize_model_parallel(tp, **sizes)
        # Megatron allows biases only on experts that are not split.
        options = MOE | sizes | {"sequence_parallel": tp > 1, "add_bias_linear": expert_tp == 1}
        for te_spec, grouped in (False, False), (True, False), (True, True):
            config = models.config_of(**options, moe_grouped_gemm=grouped)
            ddp, whole = assert_right(config, te_spec)
            _, norm, _ = get_megatron_optimizer(OptimizerConfig(lr=0.0), [ddp]).step()
            true = torch.cat([weight.grad.flatten() for weight in whole.values()]).norm()
            assert float(norm) == pytest.approx(true.item(), rel=models.TOLERANCE)
        assert ran("MoELayer.__init__") or (tp, expert_tp) == (2, 2)

    @pytest.mark.parametrize("inside", [contextlib.nullcontext, mega_adapt.stock])
    def test_per_token_router_losses_count_every_ranks_tokens(self, inside):
        initialize_model_parallel(2)
        losses = {"moe_aux_loss_coeff": 0.5, "moe_z_loss_coeff": 0.1}
        options = MOE | losses | {"moe_router_load_balancing_type": "aux_loss"}
        config = models.config_of(**options, sequence_parallel=True, calculate_per_token_loss=True)
        ddp, whole = models.build(config)
        layer = ddp.module.decoder.layers[0].mlp
        x = torch.randn(16, 1, models.HIDDEN, generator=torch.Generator().manual_seed(0))
        with inside():
            output, _ = layer(x.chunk(2)[torch.distributed.get_rank()].to(DEVICE))
            output.backward(torch.zeros_like(output))
        torch.distributed.all_reduce(found := layer.router.weight.main_grad)

        weight = whole["decoder.layers.0.mlp.router.weight"]
        logits = x[:, 0].double() @ weight.T
        loads = logits.topk(2).indices.flatten().bincount(minlength=4) / 32
        balance = 4 * logits.softmax(-1).mean(0) @ loads.double()
        (16 * (0.5 * balance + 0.1 * logits.logsumexp(-1).square().mean())).backward()
        assert (found.cpu() - weight.grad).norm() < models.TOLERANCE * weight.grad.norm()

    def test_with_stocks_moe_layer(self):
        initialize_model_parallel(2, expert_tensor_parallel_size=1)
        options = {"sequence_parallel": True, "add_bias_linear": True}
        config = models.config_of(**MOE, **options, expert_tensor_parallel_size=1)
        assert_right(config, inside=mega_adapt.stock)

    @pytest.mark.parametrize(
        "recomputed", [FULL, {"recompute_granularity": "selective", "recompute_modules": ["moe"]}]
    )
    def test_ranks_recompute_together_when_only_one_has_an_expert_that_trains(self, recomputed):
        initialize_model_parallel(expert_model_parallel_size=2)
        config = models.config_of(**MOE, **recomputed, expert_model_parallel_size=2)
        assert_right(config, trains=lambda name: ".experts.3." in name or "output" in name)


class TestFrozenWeights(DistributedTest):
    @pytest.mark.parametrize("te_spec", [False, True])
    def test_their_biases_train(self, te_spec):
        initialize_model_parallel(2)
        config = models.config_of(add_bias_linear=True, sequence_parallel=True)
        assert_right(config, te_spec, trains=lambda name: name.endswith("bias"))

    def test_those_of_grouped_experts_do_too(self):
        initialize_model_parallel(expert_model_parallel_size=2)
        options = {"add_bias_linear": True, "moe_grouped_gemm": True}
        config = models.config_of(**MOE, **options, expert_model_parallel_size=2)
        for inside in contextlib.nullcontext, mega_adapt.stock:
            assert_right(config, True, inside, trains=lambda name: name.endswith("bias"))


class TestRecomputedBias(DistributedTest):
    world_size, timeout = 1, 120

    @pytest.mark.parametrize("frozen", ["nothing", "fc2.bias"])
    def test_an_mlp_that_returns_it_trains(self, frozen):
        initialize_model_parallel()
        options = {"recompute_granularity": "selective", "recompute_modules": ["mlp"]}
        config = models.config_of(add_bias_linear=True, **options)
        for te_spec in False, True:
            ddp, _ = assert_right(config, te_spec, trains=lambda name: frozen not in name)
            assert all(weight.is_leaf for weight in ddp.parameters())


class TestPipeline(DistributedTest):
    def test_every_stage_refuses_mtp_with_learned_positions(self):
        initialize_model_parallel(1, 2)
        stages = {"pipeline_model_parallel_size": 2, "pipeline_dtype": torch.float32}
        config = models.config_of(num_layers=2, mtp_num_layers=1, **stages)
        is_first = parallel_state.is_pipeline_first_stage()
        ends = {"pre_process": is_first, "post_process": not is_first}
        with pytest.raises(ValueError, match="two separate tables"):
            models.build(config, position_embedding_type="learned_absolute", **ends)
        models.build(config, position_embedding_type="rope", **ends)


def forwards_of_each_layer(ddp):
    calls = []
    for layer in ddp.module.decoder.layers:
        layer.register_forward_pre_hook(lambda layer, _: calls.append(layer.layer_number))
    models.run(ddp, models.tokens_of())
    return [calls.count(layer.layer_number) for layer in ddp.module.decoder.layers]


class TestFrozenInputs(DistributedTest):
    world_size = 1

    @pytest.mark.parametrize("te_spec", [False, True])
    def test_a_frozen_embedding_with_each_kind_of_recomputation(self, te_spec):
        initialize_model_parallel()
        selective = [["layernorm"], ["mlp"], ["core_attn"], ["layernorm", "mlp", "core_attn"]]
        kinds = [FULL, FULL | {"recompute_num_layers": 2}, FULL | {"recompute_method": "block"}]
        kinds += [{"recompute_granularity": "selective", "recompute_modules": s} for s in selective]
        for kind, trained in itertools.product(kinds, ["decoder", "mlp"]):
            config = models.config_of(num_layers=2, **kind)
            assert_right(config, te_spec, trains=lambda name, part=trained: part in name)
        assert ran(f"{tensor_parallel.checkpoint.__module__.rpartition('.')[2]}.checkpoint")

    @pytest.mark.parametrize(
        ("trained", "forwards"),
        [("layers.0", [2, 2, 2]), ("layers.1", [1, 2, 2]), ("output_layer", [1, 1, 1])],
    )
    def test_layers_before_the_first_that_trains_are_not_recomputed(self, trained, forwards):
        initialize_model_parallel()
        config = models.config_of(num_layers=3, **FULL)
        ddp, _ = assert_right(config, trains=lambda name: trained in name)
        assert forwards_of_each_layer(ddp) == forwards

    def test_mtp_layers_train_behind_a_frozen_decoder_as_without_recomputation(self):
        initialize_model_parallel()
        (inputs, labels), gradients = batch(), []
        for options in {}, FULL:
            model = small_gpt(mtp_num_layers=1, **options).requires_grad_(False)
            model.mtp.requires_grad_()
            model(**inputs, labels=labels).mean().backward()
            gradients.append([weight.grad for weight in model.mtp.parameters()])
        torch.testing.assert_close(*gradients)
        assert all(gradient.any() for gradient in gradients[1][:2])

    @pytest.mark.parametrize("by_te", [False, True][: 1 + HAS_TE])
    def test_a_parameter_that_no_module_shows_trains_too(self, by_te):
        initialize_model_parallel()
        x, weight = torch.randn(2, 3, 3, device=DEVICE)
        weight, layer = weight.clone().requires_grad_(), torch.nn.Linear(3, 3, device=DEVICE)
        checkpoint, options = tensor_parallel.checkpoint, (False,)
        if by_te:
            from megatron.core.extensions.transformer_engine import te_checkpoint as checkpoint

            options += tensor_parallel.get_cuda_rng_tracker, None
        checkpoint(lambda x: x * weight, *options, x).sum().backward()
        checkpoint(layer.forward, *options, x).sum().backward()
        torch.testing.assert_close(weight.grad, x)
        torch.testing.assert_close(layer.weight.grad, x.sum(0).expand(3, 3))
        assert not x.requires_grad


class TestRecomputedOutputs(DistributedTest):
    world_size = 1

    @pytest.mark.parametrize("te_spec", [False, True])
    def test_they_need_no_compiler(self, te_spec):
        initialize_model_parallel()
        modules = ["layernorm", "moe_act"][: 1 + te_spec]
        options = {"recompute_granularity": "selective", "recompute_modules": modules}
        with mock.patch.object(cpp_extension, "_jit_compile", side_effect=AssertionError):
            assert_right(models.config_of(**MOE, **options, moe_grouped_gemm=te_spec), te_spec)
        assert ran("_get_share_storage") or not hasattr(
            tensor_parallel.random, "_get_share_storage"
        )


def test_fused_quick_geglu_clamps_after_the_bias():
    leaves = [torch.randn(shape, device=DEVICE) for shape in ((5, 8), (8,), (5, 1))]
    x, bias, shares = doubles = [each.double().requires_grad_() for each in leaves]
    gate, linear = (x + bias).chunk(2, -1)
    gate = gate.clamp(max=0.5)
    true = gate * torch.sigmoid(1.702 * gate) * (linear.clamp(-0.5, 0.5) + 1) * shares
    with torch.compiler.set_stance("force_eager"):
        leaves = [each.requires_grad_() for each in leaves]
        found = weighted_bias_quick_geglu_impl(*leaves, False, 1.0, 0.5)
        found = found, *torch.autograd.grad(found.sum(), leaves)
    true = true, *torch.autograd.grad(true.sum(), doubles)
    torch.testing.assert_close(found, tuple(each.float() for each in true))


def test_a_gradient_penalty_reaches_the_router():
    def gradient_of_penalty(linear, x, weight):
        x, weight = x.requires_grad_(), weight.requires_grad_()
        (of_x,) = torch.autograd.grad(linear(x, weight).sin().sum(), x, create_graph=True)
        return torch.autograd.grad(of_x.square().sum(), weight)[0]

    x, weight = 0.3 * torch.randn(2, 16, 16, device=DEVICE)
    true = gradient_of_penalty(F.linear, x.double(), weight.double())
    found = gradient_of_penalty(lambda *both: router_gating_linear(*both, None, x.dtype), x, weight)
    assert (found - true).norm() < models.TOLERANCE * true.norm()
    assert ran("RouterGatingLinearFunction.backward")
