"""Transformer Engine's specs and flags where it is not installed.

system_tests/test_checkpoints.py compares with stock in a process of its own, and with the real one.
"""

import dataclasses
import importlib.util
import io

import mega_adapt
import pytest
import torch
import torch.nn.functional as F
from megatron.core import safe_globals
from megatron.core.distributed import DistributedDataParallel
from megatron.core.extensions import transformer_engine
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.transformer import TransformerConfig

from tests_extend.commons import initialize_model_parallel, status_of
from tests_extend.harness.machine import DEVICE
from tests_extend.harness.processes import HERE, run_code
from tests_extend.support import spec_models
from tests_extend.support.spec_models import assert_alike, build, config_of, loss_and_gradients
from tests_extend.unit_tests.common import DistributedTest

pytestmark = pytest.mark.skipif(transformer_engine.HAVE_TE, reason="it is installed")

FIELDS = {field.name for field in dataclasses.fields(TransformerConfig)}
ONE_RANK = {
    **{f"{kind}_parallel_size": 1 for kind in ("tensor_model", "expert_model", "expert_tensor")},
    "sequence_parallel": False,
}
LINEAR, NORM = ["weight", "bias", "_extra_state"], ["layer_norm_weight", "layer_norm_bias"]


def small_config(**options):
    return TransformerConfig(num_layers=1, hidden_size=16, num_attention_heads=2, **options)


def hand_over(folder, saved, loaded):
    """Loss and gradients of one model, and of another that loads its checkpoint."""
    model = build(saved)
    spec_models.vary_norms_and_biases(model)
    spec_models.save(folder, model)
    expected = loss_and_gradients(model)
    model = build(loaded, seed=1)
    spec_models.load(folder, model)
    return loss_and_gradients(model), expected


def after_a_step(te_spec, seed=0):
    model = build(config_of("bf16", te_spec), seed)
    options = {"bf16": True, "use_distributed_optimizer": True, "lr": 3e-3}
    optimizer = get_megatron_optimizer(OptimizerConfig(**options), [model])
    loss_and_gradients(model)
    optimizer.step()
    return model, optimizer


class TestBothSpecs(DistributedTest):
    world_size = 2

    def test_the_local_spec_loads_the_checkpoint_and_gives_the_same_gradients(self, tmp_path):
        for name in spec_models.ON_LOCAL:
            configs = config_of(name, te_spec=True), config_of(name, te_spec=False)
            assert_alike(*hand_over(tmp_path / name, *configs), 1e-5, name)
        for module in "LayerNormColumnParallelLinear", "RowParallelGroupedLinear", "Linear":
            assert status_of(f"transformer_engine.TE{module}").ran
        reason = status_of("TransformerConfig.__post_init__", "layers").reason
        for flag in "moe_grouped_gemm", "moe_permute_fusion", "moe_router_fusion":
            assert f"{flag} is served by" in reason

    def test_a_checkpoint_of_the_local_spec_loads_too(self, tmp_path):
        for name in "gpt", "moe", "mla":
            configs = config_of(name, te_spec=False), config_of(name, te_spec=True)
            assert_alike(*hand_over(tmp_path / name, *configs), 1e-5, name)

    def test_layers_that_every_rank_holds_whole_have_the_gradients_of_one_rank(self, tmp_path):
        split = config_of("split-mla", te_spec=True)
        whole = dataclasses.replace(split, **ONE_RANK)
        model = build(split)
        spec_models.vary_norms_and_biases(model)
        spec_models.save(tmp_path, model)
        loss, gradients = loss_and_gradients(model, seed=0)
        model = build(whole, seed=1)
        spec_models.load(tmp_path, model)
        expected_loss, expected = loss_and_gradients(model, seed=0)
        expected = {k: it for k, it in expected.items() if "down_proj" in k or "norm" in k}
        found = {name: gradients[name] for name in expected}
        assert len(expected) == 13
        assert_alike((loss, found), (expected_loss, expected), 1e-5, "split-mla")

    def test_optimizer_state_that_names_its_weights_loads_into_the_other_spec(self, tmp_path):
        saved, loaded = after_a_step(te_spec=False), after_a_step(te_spec=True, seed=1)
        spec_models.save(tmp_path, *saved, layout="fully_reshardable")
        spec_models.load(tmp_path, *loaded, layout="fully_reshardable")
        for model, optimizer in saved, loaded:
            loss_and_gradients(model)
            optimizer.step()
        assert_alike(loss_and_gradients(loaded[0]), loss_and_gradients(saved[0]), 3e-3, "bf16")


class TestModules(DistributedTest):
    world_size = 1

    def test_names_and_their_order_are_transformer_engines(self):
        layers = build(dataclasses.replace(config_of("moe-with-biases", True), **ONE_RANK))
        dense, moe = (list(layer.state_dict()) for layer in layers.module.decoder.layers)
        attention = [
            "self_attention.core_attention._extra_state",
            *(f"self_attention.linear_proj.{name}" for name in LINEAR),
            *(f"self_attention.linear_qkv.{name}" for name in NORM + LINEAR),
        ]
        assert dense == [
            *attention,
            *(f"mlp.linear_fc1.{name}" for name in NORM + LINEAR),
            *(f"mlp.linear_fc2.{name}" for name in LINEAR),
        ]
        experts = [f"{kind}{index}" for index in range(4) for kind in ("weight", "bias")]
        assert [name for name in moe if "router" not in name] == [
            *attention,
            *(f"pre_mlp_layernorm.{name}" for name in LINEAR),
            *(f"mlp.experts.linear_fc{i}.{n}" for i in "12" for n in (*experts, "_extra_state")),
        ]

    @pytest.mark.parametrize("normalization", ["LayerNorm", "RMSNorm"])
    def test_a_zero_centred_gamma_starts_at_zero_and_has_one_added(self, normalization):
        initialize_model_parallel()
        config = small_config(normalization=normalization, layernorm_zero_centered_gamma=True)
        options = {"gather_output": False, "skip_bias_add": False, "is_expert": False}
        layer = transformer_engine.TELayerNormColumnParallelLinear(
            16, 8, config=config, init_method=config.init_method, bias=False, **options
        )
        assert not layer.layer_norm_weight.any()
        torch.nn.init.normal_(layer.layer_norm_weight)
        x = torch.randn(3, 2, 16, device=DEVICE)
        norm = F.layer_norm if normalization == "LayerNorm" else F.rms_norm
        normed = norm(x.double(), (16,), layer.layer_norm_weight.double() + 1, eps=1e-5)
        torch.testing.assert_close(layer(x)[0], F.linear(normed, layer.weight.double()).float())

    def test_causal_attention_ignores_the_mask_that_it_is_given(self):
        model = build(dataclasses.replace(config_of("gpt", True), **ONE_RANK)).module
        tokens = torch.arange(8, device=DEVICE)[None]
        nothing_hidden = torch.zeros(1, 1, 8, 8, dtype=torch.bool, device=DEVICE)
        logits = model(tokens, tokens, nothing_hidden)
        torch.testing.assert_close(logits[:, :4], model(tokens[:, :4], tokens[:, :4], None))

    def test_the_hybrid_models_attention_mlp_and_moe_layers_train(self):
        hybrid = "megatron.core.models.hybrid"
        spec = pytest.importorskip(f"{hybrid}.hybrid_layer_specs").hybrid_stack_spec
        model_class = importlib.import_module(f"{hybrid}.hybrid_model").HybridModel
        gpt = build(dataclasses.replace(config_of("moe-with-biases", True), **ONE_RANK))
        config = dataclasses.replace(gpt.config, num_layers=4, moe_layer_freq=1)
        options = {"hybrid_layer_pattern": "*-*E", "position_embedding_type": "rope"}
        model = model_class(config, spec, spec_models.VOCAB_SIZE, 32, **options)
        model = DistributedDataParallel(config, gpt.ddp_config, model)
        spec_models.vary_norms_and_biases(gpt)
        # The same weights in the same order: each of GPT's layers is two of the hybrid's.
        for source, target in zip(gpt.parameters(), model.parameters(), strict=True):
            target.data.copy_(source)
        loss, found = loss_and_gradients(model)
        assert status_of("MoELayer.forward").ran
        gpt.config.cross_entropy_loss_fusion = False  # whose gradient is bf16 in older releases
        with mega_adapt.stock():
            expected = loss_and_gradients(gpt)
        found = dict(zip(expected[1], found.values(), strict=True))
        assert_alike((loss, found), expected, 1e-5, "hybrid")

    def test_latent_experts_train_alike_with_recomputation_and_other_kernels(self):
        plain = dataclasses.replace(config_of("latent-moe", True), **ONE_RANK)
        flags = {"use_te_activation_func", "fused_residual_rmsnorm", "fused_single_qkv_rope"}
        flags |= {"use_transformer_engine_op_fuser", "moe_use_grouped_tensor"}
        recomputed = {"recompute_modules": ["layernorm", "moe_act", "core_attn"]}
        options = dict.fromkeys(flags & FIELDS, True) | recomputed
        fused = dataclasses.replace(plain, recompute_granularity="selective", **options)
        found, expected = (loss_and_gradients(build(config)) for config in (fused, plain))
        assert any("fc1_latent_proj" in name for name in found[1])
        assert_alike(found, expected, 1e-6, "latent-moe")
        reason = status_of("TransformerConfig.__post_init__", "layers").reason
        assert all(f"{flag} is served by" in reason for flag in flags & FIELDS)


@pytest.mark.parametrize(
    ("field", "value", "flag"),
    [
        ("fp4", "e2m1", "--fp4-format"),
        ("qk_clip", True, "--qk-clip"),
        ("cpu_offloading", True, "--cpu-offloading-num-layers"),
        ("cuda_graph_impl", "transformer_engine", "--cuda-graph-impl"),
        ("transformer_impl", "inference_optimized", "--transformer-impl"),
    ],
)
def test_a_flag_that_we_cannot_serve_is_refused_by_name(field, value, flag):
    with pytest.raises(ValueError, match=f"not installed.* {flag} \\({field}={value!r}\\)"):
        small_config(**{field: value})


def test_a_frameworks_config_whose_default_is_the_kernel_is_served_too():
    @dataclasses.dataclass
    class Provider(TransformerConfig):
        apply_rope_fusion: bool = True
        moe_permute_fusion: bool = dataclasses.field(default_factory=lambda: True)

    config = Provider(num_layers=1, hidden_size=16, num_attention_heads=2)
    assert config.apply_rope_fusion is config.moe_permute_fusion is False


def test_no_other_library_finds_transformer_engine():
    assert importlib.util.find_spec("transformer_engine") is None


def test_inside_stock_the_flags_fail_as_they_do_there():
    with mega_adapt.stock(), pytest.raises(ValueError, match="apply_rope_fusion is not available"):
        small_config(apply_rope_fusion=True)


@pytest.mark.skipif(not hasattr(safe_globals, "SafeDCPUnpickler"), reason="it reads any metadata")
def test_the_paths_of_python_3_13_may_be_in_a_checkpoint_and_nothing_else_new():
    unpickler = safe_globals.SafeDCPUnpickler(io.BytesIO())
    assert unpickler.find_class("pathlib._local", "PosixPath").__name__ == "PosixPath"
    with pytest.raises(Exception, match="pathlib"):
        unpickler.find_class("pathlib._local", "os")


@pytest.mark.slow
def test_the_spec_builds_when_megatron_was_imported_first():
    run_code(
        """
        import megatron.core.models.gpt.gpt_layer_specs
        import mega_adapt, torch
        from tests_extend.support.spec_models import build, config_of, loss_and_gradients, MODELS
        store = torch.distributed.HashStore()
        torch.distributed.init_process_group("nccl", store=store, rank=0, world_size=1)
        del MODELS["mtp"]["tensor_model_parallel_size"]
        assert 4 < loss_and_gradients(build(config_of("mtp", te_spec=True)))[0] < 7
        assert not [row for row in mega_adapt.status() if row.state in ("failed", "displaced")]
        """,
        **HERE,
    )


def test_a_plain_import_leaves_no_patch_displaced():
    """A module that we add a name to may have become an alias of another."""
    code = """
        import mega_adapt, megatron.core.models.gpt
        lost = [row for row in mega_adapt.status() if row.state in ("failed", "displaced")]
        assert not lost, lost
    """
    run_code(code, **HERE)
