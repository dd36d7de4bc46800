"""The fused head inside real models, against the same model inside `stock()`."""

import dataclasses
import functools
import importlib
import inspect
from unittest import mock

import mega_adapt
import pytest
import torch
import torch.distributed as dist
from mega_adapt.ops.loss import rows
from mega_adapt.patches.head.stock_cases import stock_reason
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.transformer import TransformerConfig, multi_token_prediction
from megatron.core.transformer.spec_utils import ModuleSpec

from tests_extend.commons import initialize_model_parallel, status_of
from tests_extend.harness.machine import DEVICE
from tests_extend.support.heads import KERNELS
from tests_extend.support.models import VOCAB_SIZE, batch, loss_and_gradients, small_gpt
from tests_extend.support.pipelines import Pipeline, assert_same_steps, small_config
from tests_extend.support.reference import kernel_calls, running
from tests_extend.unit_tests.common import DistributedTest
from tests_extend.unit_tests.losses.test_sharded import collectives

HEAD = "GPTModel._postprocess"
FIELDS = {field.name for field in dataclasses.fields(TransformerConfig)}
assert_same = functools.partial(torch.testing.assert_close, rtol=1e-4, atol=1e-5)


def stock_and_ours(run, target=HEAD, last_stage=True):
    mega_adapt.configure(head_memory_mib=0)
    with mega_adapt.stock(), kernel_calls(KERNELS) as calls:
        stock = run()
    assert not calls
    with kernel_calls(KERNELS) as calls:
        ours = run()
    # A frozen head has its gradient by the end of forward.
    in_chunks = calls["gradient"] > calls["combined_loss"] or calls["loss_and_gradient"] > 1
    assert status_of(target).ran == in_chunks == last_stage
    assert not status_of("vocab_parallel_cross_entropy").ran
    return ours, stock


def two_steps(config, **options):
    pipeline = Pipeline(config, **options)
    return [pipeline.step(seed) for seed in range(2)]


class TestTwoRanks(DistributedTest):
    world_size = 2

    @pytest.mark.parametrize("tied", [False, True], ids=["untied", "tied"])
    @pytest.mark.parametrize(
        "layout",
        [{"tp": 2}, {"tp": 2, "sequence_parallel": True}, {"pp": 2}],
        ids=["TP2", "TP2 SP", "PP2"],
    )
    @pytest.mark.slow_but("TP2-untied", "TP2 SP-tied", "PP2-tied")
    def test_training_equals_stocks(self, layout, tied):
        last = "pp" not in layout or dist.get_rank() == 1

        def run():
            return two_steps(small_config(2, **layout), tied=tied)

        assert_same_steps(*stock_and_ours(run, last_stage=last))

    @pytest.mark.parametrize("tied", [False, True], ids=["untied", "tied"])
    def test_the_distributed_optimizer_with_both_overlaps(self, tied):
        def run():
            overlaps = {"overlap_grad_reduce": True, "overlap_param_gather": True}
            config = small_config(1)
            pipeline = Pipeline(
                config, tied, use_distributed_optimizer=True, bucket_size=1000, **overlaps
            )
            (model,), losses = pipeline.wrapped, []
            settings = OptimizerConfig(lr=0.1, adam_eps=1.0, use_distributed_optimizer=True)
            optimizer = get_megatron_optimizer(settings, [model])
            inputs, labels = batch()
            for step in range(3):
                model.zero_grad_buffer()
                optimizer.zero_grad()
                losses.append(model(**inputs, labels=labels.roll(step + dist.get_rank(), 1)))
                losses[-1].mean().backward()
                model.finish_grad_sync()
                optimizer.step()
            model.disable_forward_pre_hook()
            return losses, dict(model.named_parameters())

        assert_same(*stock_and_ours(run))

    @pytest.mark.parametrize("tp", [1, 2])
    def test_mtp_heads_and_what_they_log(self, tp):
        initialize_model_parallel(tp)
        early = dict.fromkeys(FIELDS & {"mtp_loss_early_backward"}, tp == 2)
        mega_adapt.configure(disable="attention, layers")  # they round in their own way
        helper = multi_token_prediction.MTPLossLoggingHelper

        def run():
            helper.tracker.clear()
            model, (inputs, labels) = small_gpt(mtp_num_layers=2, tied=True, **early), batch()
            # Few rows of the weight can win, so that some guesses are right.
            model.shared_embedding_or_output_weight().data[2:] *= 0.01
            loss = model(**inputs, labels=labels % 2 + (labels % 3 // 2) * (VOCAB_SIZE // 2))
            loss.square().sum().backward()
            logged = {k: v.clone() for k, v in helper.tracker.items() if torch.is_tensor(v)}
            assert logged.get("correct_values", loss).any()
            return loss, logged, {name: p.grad for name, p in model.named_parameters()}

        assert_same(*stock_and_ours(run))

    def test_a_hybrid_model(self):
        pytest.importorskip("megatron.core.models.hybrid.hybrid_model")
        hybrid = importlib.import_module("megatron.core.models.hybrid.hybrid_model")
        block = importlib.import_module("megatron.core.models.hybrid.hybrid_block")
        initialize_model_parallel(2)
        layers = block.HybridStackSubmodules(attention_layer=get_gpt_layer_local_spec())
        stack = ModuleSpec(block.HybridStack, {"post_layer_norm": False}, layers)
        config = small_config(1, tp=2, use_cpu_initialization=True, init_method_std=0.3)
        model = hybrid.HybridModel(config, stack, VOCAB_SIZE, 8, "*").to(DEVICE)
        assert_same(*stock_and_ours(lambda: loss_and_gradients(model), "HybridModel.forward"))

    def test_what_one_rank_alone_does_to_its_output_layer_sends_both_to_stocks_head(self):
        def forward_hook(model):
            model.output_layer.register_forward_hook(lambda *_: None)

        def backward_hook(model):
            model.output_layer.register_full_backward_hook(lambda *_: None)

        def adapter(model):
            model.output_layer = Adapter(model.output_layer, 1)

        initialize_model_parallel(2)
        # Between the size of a shard's logits and the whole vocabulary's.
        between = 24 * VOCAB_SIZE * 3 / 2**20
        cases = [(forward_hook, "losses", 0), (backward_hook, "", 0), (adapter, "", between)]
        for change, disable, mib in [*cases, (forward_hook, "", 0), (adapter, "", 0)]:
            mega_adapt.configure(head_memory_mib=mib, disable=disable)
            model = small_gpt(sequence_parallel=True)
            model.output_layer.weight.requires_grad_(False)  # stock then gathers only once
            inputs, labels = batch()

            def run():
                loss = model(**inputs, labels=labels)  # noqa: B023
                return loss, torch.autograd.grad(loss.sum(), next(model.parameters()))  # noqa: B023

            with mega_adapt.stock():
                stock = run()
            if dist.get_rank() == 1:
                change(model)
            assert_same(run(), stock)
        assert not status_of(HEAD).ran
        assert ("on some tensor-parallel rank" in status_of(HEAD).reason) == (dist.get_rank() == 0)
        with running(KERNELS):
            loss_and_gradients(small_gpt())
        assert status_of(HEAD).ran

    def test_in_a_captured_graph_the_ranks_last_answer_holds(self):
        def capturing():
            """Only the answer is asked for, so no real capture is needed."""
            return mock.patch.multiple(
                torch.cuda, is_available=lambda: True, is_current_stream_capturing=lambda: True
            )

        initialize_model_parallel(2)
        model = small_gpt()
        ask = functools.partial(stock_reason, model, {}, {})
        with capturing():
            assert "before any ordinary call" in ask()
        assert ask() is None
        with capturing():
            assert collectives(ask) == (None, [])
            model.output_layer.register_forward_hook(print)
            with pytest.raises(mega_adapt.PatchError, match="forward hook"):
                ask()

    def test_verify_compares_it_with_stock_and_stops_at_a_fault(self):
        mega_adapt.configure(head_memory_mib=0)
        config = functools.partial(small_config, 1, tp=2, sequence_parallel=True)
        with running(KERNELS):
            plain = Pipeline(config()).step(0)
        mega_adapt.configure(verify=100)
        torch.testing.assert_close(Pipeline(config()).step(0)[0], plain[0], rtol=0, atol=0)
        for what in "losses", "hidden gradients", "weight gradients":
            assert f"{what} within" in status_of(HEAD).verified
        right = rows.gradient
        with (
            mock.patch.object(rows, "gradient", lambda *a, **k: right(*a, **k) * 1.01),
            pytest.raises(mega_adapt.PatchError, match="MEGA_ADAPT_DISABLE=head"),
        ):
            Pipeline(config()).step(0)


class Softcapped(GPTModel):
    def compute_language_model_loss(self, labels, logits):
        return super().compute_language_model_loss(labels, logits.tanh() * 1)


class Adapter(torch.nn.Module):
    def __init__(self, layer, factor=2):
        super().__init__()
        self.layer, self.factor, self.gather_output = layer, factor, False

    def forward(self, *args, **kwargs):
        return self.layer(*args, **kwargs)[0] * self.factor, None


def hooked():
    model = small_gpt()
    model.output_layer.register_forward_hook(lambda _, args, output: (output[0] * 2, None))
    return model


def adapted():
    model = small_gpt()
    model.output_layer = Adapter(model.output_layer)
    return model


def with_a_users_loss():
    mega_adapt.register_patch(
        "megatron.core.ops.loss.cross_entropy:vocab_parallel_cross_entropy",
        lambda original: lambda *args, **kwargs: original(*args, **kwargs) * 2,
    )
    return small_gpt()


ASIDE = {
    "the logits are gathered": lambda: small_gpt(parallel_output=False),
    "has a forward hook": hooked,
    "the output layer is Adapter": adapted,
    "compute_language_model_loss was replaced": lambda: small_gpt(Softcapped),
    "vocab_parallel_cross_entropy was replaced": with_a_users_loss,
}


class TestOneRank(DistributedTest):
    world_size = 1

    def test_ordinary_sizes_keep_the_plain_path_and_say_so(self):
        initialize_model_parallel()
        model, logits_mib = small_gpt(), 24 * VOCAB_SIZE * 4 / 2**20
        mega_adapt.configure(head_memory_mib=logits_mib)
        plain = loss_and_gradients(model)
        assert not status_of(HEAD).ran
        assert "the logits fit" in status_of(HEAD).reason
        mega_adapt.configure(head_memory_mib=logits_mib * 0.99, disable="losses")
        with running(KERNELS):
            assert_same(loss_and_gradients(model), plain)
        assert status_of(HEAD).ran

    @pytest.mark.parametrize("reason", ASIDE)
    def test_it_steps_aside_and_says_why(self, reason):
        initialize_model_parallel()
        model = ASIDE[reason]()
        plain = loss_and_gradients(model)
        mega_adapt.configure(head_memory_mib=0)
        torch.testing.assert_close(loss_and_gradients(model), plain, rtol=0, atol=0)
        assert not status_of(HEAD).ran
        assert reason in status_of(HEAD).reason

    def test_a_users_output_processor_wins_and_logits_are_there_without_labels(self):
        initialize_model_parallel()
        mega_adapt.configure(head_memory_mib=0)
        model, (inputs, labels) = small_gpt(), batch()
        logits = model(**inputs)
        assert logits.shape == (3, 8, VOCAB_SIZE)
        if "output_processor" in inspect.signature(GPTModel.forward).parameters:

            def processor(hidden_states, output_layer, **_):
                return output_layer(hidden_states)[0].transpose(0, 1)

            assert torch.equal(model(**inputs, labels=labels, output_processor=processor), logits)
            assert "output_processor" in status_of(HEAD).reason

    @pytest.mark.skipif("use_mup" not in FIELDS, reason="this release has no muP")
    def test_the_mup_scale_and_a_frozen_weight(self):
        initialize_model_parallel()
        model, (inputs, labels) = small_gpt(use_mup=True, mup_output_mult=0.3), batch()
        model.output_layer.weight.requires_grad_(False)

        def run():
            loss = model(**inputs, labels=labels)
            return loss, torch.autograd.grad(loss.sum(), model.embedding.word_embeddings.weight)

        assert_same(*stock_and_ours(run))

    @pytest.mark.parametrize("tied", [False, True], ids=["untied", "tied"])
    def test_accumulation_fusion_with_overlap(self, tied):
        mega_adapt.configure(head_memory_mib=0)

        def run(fusion):
            config = small_config(1, gradient_accumulation_fusion=fusion)
            pipeline = Pipeline(config, tied, overlap_grad_reduce=True)
            config.no_sync_func = pipeline.wrapped[0].no_sync
            return [pipeline.step(seed) for seed in range(2)]

        with mega_adapt.stock():
            stock = run(False)
        with running(KERNELS):
            assert_same_steps(run(True), stock)
        assert status_of(HEAD).ran

    def test_an_unforeseen_reader_of_the_logits_is_an_error_that_leaves_the_model_whole(self):
        initialize_model_parallel()
        mega_adapt.configure(head_memory_mib=0)
        model = small_gpt()
        with (
            mock.patch("megatron.core.models.gpt.gpt_model.has_config_logger_enabled"),
            mock.patch(
                "megatron.core.models.gpt.gpt_model.log_config_to_disk",
                lambda _, payload, **__: payload["logits"].float(),
            ),
            pytest.raises(mega_adapt.PatchError, match=r"'float'.*MEGA_ADAPT_DISABLE=head"),
        ):
            loss_and_gradients(model)
        assert model(**batch()[0]).shape == (3, 8, VOCAB_SIZE)
