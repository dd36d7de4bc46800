"""The layers' kernels inside a real model: stock's results, in less memory."""

import contextlib
import inspect
import sys
import types
import weakref
from unittest import mock

import mega_adapt
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from mega_adapt.kernels.activation import in_torch, in_triton
from megatron.core import package_info, parallel_state
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron.core.fusions.fused_bias_dropout import get_bias_dropout_add
from megatron.core.models.common.embeddings.rope_utils import apply_rotary_pos_emb
from megatron.core.transformer import attention
from torch.utils.checkpoint import checkpoint

from benchmarks.harness.models import Model
from benchmarks.harness.rows import read_row
from benchmarks.harness.trainer import Trainer
from tests_extend.commons import initialize_model_parallel, status_of
from tests_extend.harness.machine import DEVICE, HAS_TE, ON_GPU
from tests_extend.harness.processes import run_code
from tests_extend.support.gpt import UNFUSED
from tests_extend.support.layers import (
    BATCH,
    FFN,
    HIDDEN,
    LENGTH,
    assert_same,
    check,
    kept_for_backward,
    kernel_calls,
    logits_of,
    model_of,
    results_of,
)
from tests_extend.unit_tests.common import DistributedTest

ADD, TE = "bias_dropout_add_fused_train", "transformer_engine.pytorch"
HALVES = "TransformerLayer._forward_attention", "TransformerLayer._forward_mlp"
# Five norms, and the layers' four again in backward. The activations' backward makes their results.
A_LLAMAS_CALLS = {
    "norm": 9,
    "norm_backward": 5,
    "activate": 2,
    "activate_backward": 2,
    "split_qkv": 2,
    "join_qkv": 2,
}
GPT = {"normalization": "LayerNorm", "gated_linear_unit": False, "activation_func": F.gelu}
FULL_RECOMPUTE = {"recompute_granularity": "full", "recompute_method": "uniform"}
QK_NORM = {"qk_layernorm": True}
QK_NORMS_APART = {"norm": 13, "norm_backward": 9, "rotate": 8}
STOCK_MLP = {"norm": 7, "activate": 0, "activate_backward": 0}
SELECTIVE = {"recompute_granularity": "selective"}

# name: (the model's options, the calls that differ from a Llama's)
MODELS = {
    "llama": ({}, {}),
    "unfused": (UNFUSED, {}),
    "biases": ({"add_bias_linear": True, **UNFUSED}, {}),
    "gpt": ({**GPT, "add_bias_linear": True, **UNFUSED}, {}),
    "geglu": ({"activation_func": F.gelu, **UNFUSED}, {}),
    "partial and interleaved": ({"rotary_percent": 0.5, "rotary_interleaved": True}, {}),
    "zero-centred": ({"layernorm_zero_centered_gamma": True}, {}),
    "a layer without positions": ({"no_rope_freq": [1, 0]}, {}),
    "qk norm": (QK_NORM, {}),
    "qk norm, zero-centred, on a part of the layers' positions": (
        {**QK_NORM, "layernorm_zero_centered_gamma": True, "no_rope_freq": [1, 0]},
        {},
    ),
    "qk LayerNorm": ({**QK_NORM, "normalization": "LayerNorm"}, QK_NORMS_APART),
    "gated attention": ({"attention_output_gate": True}, {}),
    "gated attention with qk norms": ({"attention_output_gate": True, **QK_NORM}, {}),
    "clamped": (
        {"activation_func_clamp_value": 0.5, "activation_func": F.gelu, **UNFUSED},
        STOCK_MLP,
    ),
    "shifted": ({"glu_linear_offset": 1.0, **UNFUSED}, STOCK_MLP),
    "relu": ({"activation_func": F.relu, **UNFUSED}, STOCK_MLP),
    "full recompute": (
        {**FULL_RECOMPUTE, "recompute_num_layers": 1},
        {"norm": 13, "activate": 2, "split_qkv": 4},
    ),
    "selective recompute": (
        {**SELECTIVE, "recompute_modules": ["core_attn", "mlp"]},
        {"norm": None, "activate": 4},
    ),
}
if (package_info.MAJOR, package_info.MINOR) >= (0, 20):  # before that, stock's needs TE
    MODELS["recomputed norms"] = {**SELECTIVE, "recompute_modules": ["layernorm"]}, {"norm": None}
# On a GPU, torch.compile takes seconds for each of stock's.
COMPILED = {
    "gpt, fused": ({**GPT, "add_bias_linear": True}, {}),
    "geglu, fused": ({"activation_func": F.gelu}, {}),
    "swiglu with biases, fused": ({"add_bias_linear": True}, {}),
}


def assert_calls(calls, case, **changes):
    wanted = {name: count for name, count in (A_LLAMAS_CALLS | changes).items() if count != 0}
    found = {name: count if wanted.get(name) else None for name, count in (+calls).items()}
    assert found == wanted, (case, found)


class KeepingNothing(torch.nn.Module):
    def forward(self, query, key, value, *_, **__):
        return (query + (key + value).sum(2, keepdim=True)).flatten(2)


class TestOneRank(DistributedTest):
    world_size = 1

    @pytest.mark.parametrize("te_spec", [False, True])
    def test_each_kind_of_model_gets_stocks_results(self, te_spec):
        initialize_model_parallel()
        for case, (options, changes) in (MODELS | ({} if ON_GPU else COMPILED)).items():
            calls = check(model_of(te_spec, **options), case)
            if te_spec and HAS_TE:  # a norm that it calls, as the last one, is its own
                changes = changes | {"norm": None, "norm_backward": None}
            assert_calls(calls, case, **changes)
        assert all(status_of(name).ran for name in HALVES)
        assert "clamp_value is set" in status_of("MLP.forward").reason

    @pytest.mark.parametrize("te_spec", [False, True])
    def test_a_layer_keeps_neither_a_norms_result_nor_an_activations(self, te_spec):
        initialize_model_parallel()
        layer = model_of(te_spec).decoder.layers[0]
        layer.self_attention.core_attention = KeepingNothing()
        x = torch.randn(LENGTH, BATCH, HIDDEN, device=DEVICE, requires_grad=True)
        # Each half's input, attention's output, and the gate and its partner before the activation.
        wanted = 4 * BATCH * LENGTH * (2 * HIDDEN + HIDDEN + 2 * FFN)
        assert kept_for_backward(layer(x, attention_mask=None)[0]) == wanted

    def test_the_residuals_gradient_is_added_inside_the_norms_kernel(self):
        initialize_model_parallel()
        for options in {}, UNFUSED:
            layer = model_of(**options).decoder.layers[0]
            x = torch.randn(LENGTH, BATCH, HIDDEN, device=DEVICE, requires_grad=True)
            output, _ = layer(x, attention_mask=None)
            assert "NormFunction" in output.grad_fn.next_functions[0][0].name()

    def test_hooks_and_adapters_see_and_change_what_they_do_in_stock(self):
        initialize_model_parallel()
        seen = []

        def scale_in_place(module, inputs):
            inputs[0].mul_(2)

        def scale_unseen(module, inputs):
            with torch.no_grad():
                inputs[0].mul_(2)

        def flip_gradient(module, inputs, output):
            inputs[0].register_hook(lambda gradient: gradient.flip(-1))

        def scale_gradient_in_place(module, inputs, output):
            inputs[0].register_hook(lambda gradient: gradient.mul_(3))

        def adapt(module, inputs, output):
            return output[0] + inputs[0].square().mean(-1, keepdim=True), output[1]

        class Doubling(torch.autograd.Function):  # in place and unannounced, as an all-reduce is
            forward = staticmethod(lambda ctx, x: (x.data.mul_(2), x)[1])
            backward = staticmethod(lambda ctx, gradient: gradient * 2)

        def scale_in_a_function(module, inputs):
            return Doubling.apply(inputs[0])

        def half_of_it(module, inputs):
            return inputs[0][:1].expand_as(inputs[0])

        def record(module, input_gradients, output_gradients):
            seen.append(input_gradients[0].clone())

        before = scale_in_place, scale_unseen, scale_in_a_function, half_of_it
        hooks = [
            *(("register_forward_pre_hook", f) for f in before),
            *(
                ("register_forward_hook", f)
                for f in (flip_gradient, scale_gradient_in_place, adapt)
            ),
            ("register_full_backward_hook", record),
        ]
        for kind, hook in hooks:
            model = model_of(**UNFUSED)
            mlp = model.decoder.layers[1].mlp
            for module in mlp.linear_fc1, mlp.linear_fc2:
                getattr(module, kind)(hook)
            assert check(model, hook.__name__)["activate_backward"] >= 2
        assert_same(dict(enumerate(seen[2:])), dict(enumerate(seen[:2])))

    def test_whoever_looks_between_the_split_and_the_rotation_sees_stocks_queries(self):
        initialize_model_parallel()

        def doubled(x, angles, **options):
            return apply_rotary_pos_emb(x, 2 * angles, **options)

        def shifted(layer, *args, **options):
            query, key, value = type(layer).get_query_key_value_tensors(layer, *args, **options)
            return query + 1, key, value

        with mock.patch.object(attention, "apply_rotary_pos_emb", doubled):
            assert_calls(check(model_of()), "another rotation", norm=7, rotate=8)
        model = model_of()
        layer = model.decoder.layers[0].self_attention
        layer.get_query_key_value_tensors = types.MethodType(shifted, layer)
        assert_calls(check(model), "another split", norm=8, rotate=4)

    @pytest.mark.parametrize("te_spec", [False, True])
    def test_qk_norms_that_someone_changed_or_watches_are_called(self, te_spec):
        initialize_model_parallel()

        def add_a_hook(norm):
            norm.register_forward_hook(lambda _, __, output: output + 1)

        def add_a_pre_hook(norm):
            norm.register_forward_pre_hook(lambda _, inputs: inputs[0] + 1)

        def add_a_backward_hook(norm):
            norm.register_full_backward_hook(lambda _, gradients, __: (2 * gradients[0],))

        def replace_forward(norm):
            norm.forward = lambda x: type(norm).forward(norm, x + 1)

        def subclass(norm):
            own = type(norm)
            norm.__class__ = type("Shifted", (own,), {"__call__": lambda n, x: n.forward(x + 1)})

        def change_eps(norm):
            norm.eps = 0.5

        hooks = add_a_hook, add_a_pre_hook, add_a_backward_hook
        for change in *hooks, replace_forward, subclass, change_eps:
            model = model_of(te_spec, **QK_NORM)
            change(model.decoder.layers[1].self_attention.k_layernorm)
            calls = check(model, change.__name__)
            assert calls["rotate"] == 4, change
            if not (te_spec and HAS_TE):
                assert_calls(calls, change, norm=11, norm_backward=7, rotate=4)

        model = model_of(te_spec, **QK_NORM)
        kind = type(model.decoder.layers[0].self_attention.q_layernorm)
        forward = kind.forward
        with mock.patch.object(kind, "forward", lambda norm, x: forward(norm, x + 1)):
            assert check(model, "the class's forward")["rotate"] == 8

        theirs = type("RMSNorm", (kind,), {"forward": lambda norm, x: forward(norm, x + 1)})
        model.decoder.layers[0].self_attention.q_layernorm.__class__ = theirs
        with mock.patch.dict(sys.modules, {TE: types.SimpleNamespace(RMSNorm=theirs)}):
            assert check(model, "a class in the place of Transformer Engine's")["rotate"] == 4

    def test_a_qk_norm_that_gets_a_hook_during_the_layers_forward_is_called_before_rotation(self):
        initialize_model_parallel()
        model, handles = model_of(**QK_NORM), []
        layer = model.decoder.layers[0].self_attention

        def add(*_):
            handles.append(layer.q_layernorm.register_forward_hook(lambda _, __, y: y + 1))

        layer.linear_qkv.register_forward_hook(add)
        layer.register_forward_hook(lambda *_: handles.pop().remove())
        assert_calls(check(model), "late", norm=10, norm_backward=7, rotate=4)

    def test_frozen_weights_and_other_ways_to_differentiate(self):
        initialize_model_parallel()
        parts = "linear_fc2", "linear_qkv", "norm", "q_layernorm", "embedding", "embedding|layers.0"
        for frozen in parts:
            model = model_of(**QK_NORM)
            for name, weight in model.named_parameters():
                weight.requires_grad = not any(part in name for part in frozen.split("|"))
            assert check(model, frozen)["norm_backward"] >= 3

        def twice(model):
            logits = logits_of(model)
            torch.autograd.grad(
                logits.square().sum(),
                model.decoder.layers[1].mlp.linear_fc2.weight,
                retain_graph=True,
            )
            logits.cos().sum().backward(retain_graph=True)
            return logits

        def offloaded(model):
            with torch.autograd.graph.save_on_cpu():
                return logits_of(model)

        def checkpointed(model):
            return checkpoint(logits_of, model, use_reentrant=False)

        assert check(model_of(), "twice", twice)["norm_backward"] >= 10
        assert_calls(check(model_of(), "offloaded", offloaded), "offloaded")
        model = model_of()
        assert_same(results_of(model, checkpointed), results_of(model), "checkpointed")
        with torch.inference_mode():
            found = logits_of(model.eval())
            with mega_adapt.stock():
                assert_same({"logits": found}, {"logits": logits_of(model)})

    def test_what_the_kernels_do_not_take_goes_to_stock_with_a_reason(self):
        initialize_model_parallel()
        mega_adapt.configure(disable="attention")
        assert not check(model_of(**UNFUSED).double()).total()
        assert "torch.float64" in status_of("MLP.forward").reason
        with torch.autocast(DEVICE, torch.bfloat16), kernel_calls() as calls:
            logits_of(model_of(**UNFUSED))
        assert not calls.total()
        norms = (row for row in mega_adapt.status() if "WrappedTorchNorm" in row.target)
        assert any("autocast" in row.reason for row in norms)

    def test_verify_changes_no_bit_and_stops_at_a_wrong_kernel(self):
        initialize_model_parallel()
        mega_adapt.configure(disable="attention")
        model = model_of(**QK_NORM)
        model.decoder.layers[1].self_attention.k_layernorm.eps = 0.5  # so this one rotates apart
        wanted = results_of(model)
        mega_adapt.configure(verify=1)
        assert_same(results_of(model), wanted, tolerance=0)
        assert sum("gradients within" in row.verified for row in mega_adapt.status()) == 4
        mega_adapt.configure(verify=2)
        kernels = in_triton if ON_GPU else in_torch
        with (
            mock.patch.object(kernels, "activate_backward", lambda x, _, dy, *__: (x, dy)),
            pytest.raises(mega_adapt.PatchError, match=r"gradients of .*_forward_mlp differ"),
        ):
            logits_of(model)

    def test_latent_attentions_order_of_pairs_is_stocks(self):
        initialize_model_parallel()
        config = model_of().config
        config.multi_latent_attention = True  # which older releases go by
        newer = "mla_rotary_interleaved" in inspect.signature(apply_rotary_pos_emb).parameters
        options = {"config": config, **({"mla_rotary_interleaved": True} if newer else {})}
        x, angles = torch.randn(5, 2, 3, 8, device=DEVICE), torch.randn(5, 1, 1, 8, device=DEVICE)
        with mega_adapt.stock():
            wanted = apply_rotary_pos_emb(x, angles, **options)
        with kernel_calls() as calls:
            torch.testing.assert_close(apply_rotary_pos_emb(x, angles, **options), wanted)
        assert calls == {"rotate": 1}

    def test_what_there_is_to_fuse_into_a_residual_connection_stays_megatrons(self):
        x, residual = torch.randn(2, 64, 1, 8, device=DEVICE)
        bias = torch.randn(8, device=DEVICE)
        for work in (
            ((x, bias), residual, 0.0),
            ((x, None), residual, 0.5),
            ((x, None), x.half(), 0.0),
        ):
            results = []
            for block in mega_adapt.stock(), contextlib.nullcontext():
                torch.manual_seed(0)
                with block:
                    results.append(get_bias_dropout_add(True, True)(*work))
            torch.testing.assert_close(*results, rtol=0, atol=0)
        assert not status_of(ADD).ran
        assert "not needed" in status_of(ADD).reason


def bucket_gradients(model):
    buckets = DistributedDataParallelConfig(overlap_grad_reduce=True, bucket_size=2000)
    ddp = DistributedDataParallel(model.config, buckets, model)
    ddp.zero_grad_buffer()
    for scale, block in enumerate([ddp.no_sync(), contextlib.nullcontext()], 1):
        with block:
            (logits_of(ddp) * scale).sin().sum().backward()
    ddp.finish_grad_sync()
    return {name: weight.main_grad for name, weight in model.named_parameters()}


@pytest.mark.skipif(not ON_GPU, reason="CUDA graphs need a GPU")
class TestGraphs(DistributedTest):
    world_size = 1
    fresh = True  # Megatron keeps its graphs for good

    def test_megatrons_graphs_train_as_eager_layers_do(self):
        parallel_state.initialize_model_parallel()
        model = Model(3, 64, 96, 4, 2, 16, 128, 32, microbatch=64, microbatches=2)
        graphed = Trainer(model, read_row("pip+us+graphs"), 64)
        found = [graphed.step() for _ in range(2)]
        with kernel_calls() as calls:
            found.append(graphed.step())
        assert calls["split_qkv"] == 0  # which the graphs hold
        assert calls["norm_backward"] == (
            0 if HAS_TE else 2
        )  # the last norm's, in no layer's graph
        eager = Trainer(model, read_row("pip+us"), 64)
        assert found == [pytest.approx(eager.step(), rel=1e-3) for _ in range(3)]


class TestTwoRanks(DistributedTest):
    world_size = 2

    def test_packed_rows_are_rotated_as_stock_rotates_them(self):
        initialize_model_parallel()
        offsets = torch.tensor([0, 8, 12, 24], dtype=torch.int32, device=DEVICE)
        for interleaved, ranks, rows in (False, 1, 12), (True, 2, 12), (False, 2, 24):
            group = dist.group.WORLD if ranks == 2 else parallel_state.get_context_parallel_group()
            config = model_of(rotary_interleaved=interleaved).config
            x = torch.randn(24 // ranks, 3, 8, device=DEVICE)
            options = {"config": config, "cu_seqlens": offsets, "mscale": 1.5, "cp_group": group}
            angles = torch.randn(rows, 1, 1, 6, device=DEVICE)
            with mega_adapt.stock():
                wanted = apply_rotary_pos_emb(x, angles, **options)
            with kernel_calls() as calls:
                torch.testing.assert_close(apply_rotary_pos_emb(x, angles, **options), wanted)
            assert calls == {"packed_positions": 1, "rotate": 1}

    @pytest.mark.parametrize("hooked_rank", [None, 1])
    def test_qk_norms_weights_are_awaited_under_overlap_param_gather(self, hooked_rank):
        initialize_model_parallel()
        model = model_of(**QK_NORM)
        wanted = logits_of(model).detach()
        if hooked := dist.get_rank() == hooked_rank:  # it calls the norms, and the other does not
            model.decoder.layers[1].self_attention.k_layernorm.register_forward_hook(
                lambda *_: None
            )
        buckets = DistributedDataParallelConfig(
            use_distributed_optimizer=True,
            overlap_grad_reduce=True,
            overlap_param_gather=True,
            bucket_size=1,
        )
        ddp = DistributedDataParallel(model.config, buckets, model)
        for bucket in ddp.buffers[0].buckets:  # as after a step, the other rank's half is stale
            bucket.param_data.chunk(2)[1 - dist.get_rank()].zero_()
        with kernel_calls() as calls:
            assert_same({"logits": logits_of(ddp)}, {"logits": wanted})
        apart = {"norm": 7, "rotate": 2} if hooked else {}
        assert +calls == {"norm": 5, "activate": 2, "split_qkv": 2} | apart
        norm = model.decoder.layers[0].self_attention.q_layernorm
        (hook,) = map(weakref.ref, norm._forward_pre_hooks.values())
        ddp.disable_forward_pre_hook()
        assert hook() is None, "we hold DDP's hook, and through it the model"

    def test_tensor_and_sequence_parallelism_with_accumulation_fusion(self):
        initialize_model_parallel(2)
        assert parallel_state.get_data_parallel_world_size() == 1
        for te_spec, sequence_parallel, fusion, groups in (
            (False, False, False, 2),
            (False, True, True, 1),
            (True, True, False, 2),
            (True, False, True, 2),
        ):
            options = {"sequence_parallel": sequence_parallel, "num_query_groups": groups}
            options["qk_layernorm"] = te_spec
            case = f"{te_spec=}, {fusion=}, {options}"
            model = model_of(te_spec, **options)
            with mega_adapt.stock():
                wanted = bucket_gradients(model)
            model = model_of(te_spec, gradient_accumulation_fusion=fusion, **options)
            with kernel_calls() as calls:
                found = bucket_gradients(model)
            assert_same(found, wanted, case)
            assert (calls["activate"], calls["activate_backward"]) == (4, 4)
            # The last norm is Transformer Engine's own. With one group, attention's code runs.
            assert calls["norm"] == 18 - 2 * (te_spec and HAS_TE) - 4 * (groups == 1)


def test_megatrons_compiled_function_is_not_taken_for_another_librarys():
    run_code(
        f"""
        from megatron.core.fusions.fused_bias_dropout import get_bias_dropout_add
        import mega_adapt, torch

        x = torch.arange(3.0)
        assert get_bias_dropout_add(True, True)((x, None), x, 0.0).tolist() == [0, 2, 4]
        (row,) = (row for row in mega_adapt.status() if row.target.endswith("{ADD}"))
        assert row.state == "active" and row.ran, row
        """
    )
