"""The loss inside a real GPTModel."""

import copy
import functools
import inspect
import io
import pickle
import sys
import types
from concurrent.futures import ThreadPoolExecutor

import cloudpickle
import mega_adapt
import pytest
import torch
import torch.distributed as dist
from mega_adapt.patches.losses import cross_entropy
from megatron.core import tensor_parallel
from megatron.core.models.gpt import GPTModel

from tests_extend.commons import initialize_model_parallel, status_of
from tests_extend.support.models import VOCAB_SIZE, batch, loss_and_gradients, small_gpt
from tests_extend.support.reference import (
    assert_matches,
    differentiate,
    expected,
    kernel_calls,
    problem,
    running,
    shard,
)
from tests_extend.unit_tests.common import DistributedTest

MODEL_LOSS = "compute_language_model_loss"
LINEAR = "linear_with_grad_accumulation_and_async_allreduce"


def assert_same_training(actual, wanted):
    torch.testing.assert_close(actual, wanted, rtol=1e-4, atol=1e-5)


def watch_logits(model):
    """Learns whether the gradient took the logits' memory, without holding on to them."""
    reused, loss = [], inspect.unwrap(cross_entropy.differentiable_loss)

    @functools.wraps(loss)
    def watched(logits, *args, **kwargs):
        address = logits.data_ptr()
        logits.register_hook(lambda gradient: reused.append(gradient.data_ptr() == address))
        return loss(logits, *args, **kwargs)

    # Anything in Megatron would count as code that may edit them.
    cross_entropy.differentiable_loss = watched
    return reused


class TestTwoShards(DistributedTest):
    world_size = 2

    @pytest.mark.parametrize("mtp_num_layers", [None, 1])
    @pytest.mark.slow_when_interpreted
    def test_loss_and_gradients_equal_stocks_in_the_logits_memory(self, kernels, mtp_num_layers):
        initialize_model_parallel(2)
        model = small_gpt(mtp_num_layers=mtp_num_layers)
        with mega_adapt.stock(), kernel_calls(kernels) as calls:
            stock = loss_and_gradients(model)
        assert not calls
        for fusion, name in (False, ""), (True, "fused_"):
            model = small_gpt(mtp_num_layers=mtp_num_layers, cross_entropy_loss_fusion=fusion)
            reused = watch_logits(model)
            assert not status_of(f"{name}vocab_parallel_cross_entropy").ran
            with running(kernels):
                assert_same_training(loss_and_gradients(model), stock)
            assert status_of(f"{name}vocab_parallel_cross_entropy").ran
            assert reused == [True] * (1 + (mtp_num_layers or 0))

    @pytest.mark.slow_when_interpreted
    def test_gathered_logits_give_the_tp1_loss_and_gradients(self, kernels):
        initialize_model_parallel(1)
        with mega_adapt.stock():
            tp1_loss, tp1_gradients = loss_and_gradients(small_gpt())
        initialize_model_parallel(2)
        model = small_gpt(parallel_output=False)
        with running(kernels):
            loss, gradients = loss_and_gradients(model)
        assert_same_training(loss, tp1_loss)
        for name in "output_layer.weight", "embedding.word_embeddings.weight":
            assert_same_training(gradients[name], tp1_gradients[name].chunk(2)[dist.get_rank()])
        with mega_adapt.stock():
            assert_same_training(loss_and_gradients(model)[0], tp1_loss + 0.69314718)

    def test_the_models_loss_compiles_whole_for_sharded_and_gathered_logits(self):
        initialize_model_parallel(2)
        logits, target, upstream = problem(8, 3, VOCAB_SIZE)
        method = getattr(small_gpt(), MODEL_LOSS)
        compiled = torch.compile(method, fullgraph=True, backend="aot_eager")
        for group in dist.group.WORLD, None:
            actual = differentiate(
                lambda x: compiled(target.T, x).T, shard(logits, group), upstream
            )
            assert_matches(actual, expected(logits, target, upstream), group)
        assert "torch.compile" in status_of(MODEL_LOSS).reason


class TestOneRank(DistributedTest):
    world_size = 1

    def test_logits_that_a_hook_saw_are_not_overwritten(self):
        initialize_model_parallel()
        model, seen = small_gpt(), []
        model.output_layer.register_forward_hook(
            lambda module, args, output: seen.extend([output[0], output[0].clone()])
        )
        loss_and_gradients(model)
        assert torch.equal(*seen)
        assert "has a hook" in status_of(MODEL_LOSS).reason

    @pytest.mark.parametrize("holder", ["variable", "view", "autograd"])
    def test_logits_that_a_subclass_holds_are_not_overwritten(self, holder):
        seen = []

        class Subclass(GPTModel):
            def compute_language_model_loss(self, labels, logits):
                if holder == "autograd":
                    logits = logits.tanh()  # its backward reads its result
                else:
                    kept = logits if holder == "variable" else logits.detach()[1:]
                    seen[:] = kept, kept.clone()
                return super().compute_language_model_loss(labels, logits)

        initialize_model_parallel()
        model = small_gpt(Subclass)
        ours = loss_and_gradients(model)
        assert holder == "autograd" or torch.equal(*seen)
        assert "other code still holds them" in status_of(MODEL_LOSS).reason
        with mega_adapt.stock():
            reference = small_gpt()
            if holder == "autograd":
                original = reference.compute_language_model_loss
                reference.compute_language_model_loss = lambda y, x: original(y, x.tanh() * 1)
            assert_same_training(ours, loss_and_gradients(reference))

    def test_16_bit_logits_are_copied_exactly_when_other_code_could_edit_them(self):
        kept = []

        def keep(logits):
            kept.append(logits)
            return logits

        class Subclass(GPTModel):
            def compute_language_model_loss(self, labels, logits):
                return super().compute_language_model_loss(labels, keep(logits))

        def hook(model):
            model.output_layer.register_forward_hook(lambda *call: kept.append(call[2][0]))

        def wrap_the_layer(model):
            forward = model.output_layer.forward
            model.output_layer.forward = lambda *a, **k: (keep(forward(*a, **k)[0]), None)

        def wrap_the_loss(model):
            def loss(logits, labels, group):
                return tensor_parallel.vocab_parallel_cross_entropy(keep(logits), labels)

            model.vocab_parallel_cross_entropy = loss

        def wrap_the_product(model):
            product = model.output_layer._forward_impl
            model.output_layer._forward_impl = lambda *a, **k: keep(product(*a, **k))

        def replace_the_scale(model):
            model._scale_logits = keep

        def observe(model):
            observation = sys.modules["megatron.core.tensor_observation"]
            kinds = frozenset({"output_logits"})
            observing = observation.capture_tensor_observations(lambda *a: keep(a[3]), kinds)
            model.forward = observing(model.forward)

        def watch_the_functions(model):
            class Keeping(torch.overrides.TorchFunctionMode):
                def __torch_function__(self, function, types, args=(), kwargs=None):
                    result = function(*args, **kwargs or {})
                    is_logits = function is torch.matmul and result.size(-1) == VOCAB_SIZE
                    return keep(result) if is_logits else result

            def forward(*args, inner=model.forward, **kwargs):
                with Keeping():
                    return inner(*args, **kwargs)

            model.forward = forward

        def patch_the_linear(model):
            inner = getattr(layers := tensor_parallel.layers, LINEAR)

            @functools.wraps(inner)
            def linear(x, weight, *args, **kwargs):
                result = inner(x, weight, *args, **kwargs)
                return keep(result) if weight is model.output_layer.weight else result

            setattr(layers, LINEAR, linear)

        def gradient(model):
            inputs, labels = batch()
            loss = model.bfloat16()(**inputs, labels=labels)
            assert kept or model is plain
            while kept:
                kept.pop().data.zero_()  # which autograd cannot see
            return torch.autograd.grad(loss.sum(), list(model.parameters()))

        initialize_model_parallel()
        mega_adapt.configure(disable="layers")  # which rounds otherwise around a patched linear
        plain = small_gpt()
        reused = watch_logits(plain)
        wanted = gradient(plain)
        assert (reused, status_of(MODEL_LOSS).reason) == ([True], "")
        changes = [lambda model: setattr(model, "__class__", Subclass), hook, wrap_the_layer]
        changes += [wrap_the_loss] * hasattr(plain, "vocab_parallel_cross_entropy")
        changes += [replace_the_scale] * hasattr(plain, "_scale_logits")
        changes += [observe] * ("megatron.core.tensor_observation" in sys.modules)
        for change in *changes, wrap_the_product, watch_the_functions, patch_the_linear:
            change(model := small_gpt())
            assert all(map(torch.equal, gradient(model), wanted))
        assert "code that is not Megatron's" in status_of(MODEL_LOSS).reason

    def test_mtps_logits_are_copied_only_if_other_code_runs_it(self):
        initialize_model_parallel()
        model, (inputs, labels) = small_gpt(mtp_num_layers=1).bfloat16(), batch()
        model(**inputs, labels=labels).sum().backward()
        assert "not Megatron's" not in status_of(MODEL_LOSS).reason
        gpt = sys.modules[GPTModel.__module__]
        if original := getattr(gpt, "process_mtp_loss", None):
            gpt.process_mtp_loss = lambda **arguments: original(**arguments)
            model(**inputs, labels=labels)
            assert "not Megatron's" in status_of(MODEL_LOSS).reason

    def test_backward_twice_through_a_retained_graph(self):
        initialize_model_parallel()
        model, (inputs, labels) = small_gpt(), batch()
        loss = model(**inputs, labels=labels).sum()
        (first,) = torch.autograd.grad(loss, model.output_layer.weight, retain_graph=True)
        assert torch.equal(first, torch.autograd.grad(loss, model.output_layer.weight)[0])
        assert status_of(MODEL_LOSS).ran

    @pytest.mark.parametrize("head_memory_mib", [None, 0])
    def test_a_replacement_of_transformer_engines_loss_is_kept(self, monkeypatch, head_memory_mib):
        def their_loss(logits, labels, *args, **kwargs):
            return torch.full_like(logits[..., 0], 42)

        # Without Transformer Engine, `layers` would turn the config's choice into "native".
        mega_adapt.configure(head_memory_mib=head_memory_mib, disable="layers")
        for module, name in (
            ("models.common.language_module.language_module", "te_parallel_cross_entropy"),
            ("models.backends", "te_cross_entropy"),
            ("extensions.transformer_engine", "te_cross_entropy"),
            ("ops.loss.backends", "te_cross_entropy"),
        ):
            if found := sys.modules.get(f"megatron.core.{module}"):
                monkeypatch.setattr(found, name, their_loss, raising=False)
        initialize_model_parallel()
        model = small_gpt(cross_entropy_loss_fusion=True, cross_entropy_fusion_impl="te")
        inputs, labels = batch()
        assert (model(**inputs, labels=labels) == 42).all()
        assert not any(row.ran for row in mega_adapt.status() if "cross_entropy" in row.target)
        if head_memory_mib == 0:
            assert "was replaced" in status_of("GPTModel._postprocess").reason

    def test_a_model_that_chose_ligers_loss_keeps_it(self):
        initialize_model_parallel()
        model, (inputs, labels) = small_gpt(cross_entropy_loss_fusion=True), batch()
        if not hasattr(model, "vocab_parallel_cross_entropy"):
            pytest.skip("this release has no such choice")
        model.config.cross_entropy_fusion_impl = "liger"
        model.vocab_parallel_cross_entropy = lambda logits, *_: torch.full_like(logits[..., 0], 42)
        assert (model(**inputs, labels=labels) == 42).all()
        assert "cross_entropy_fusion_impl is liger" in status_of(MODEL_LOSS).reason
        assert not any(row.ran for row in mega_adapt.status() if row.feature == "losses")

    def test_stock_blocks_nest_reach_other_threads_and_end_on_an_error(self, kernels):
        initialize_model_parallel()
        logits, target, _ = problem(4, 64)

        def ours_ran():
            with kernel_calls(kernels) as calls:
                tensor_parallel.vocab_parallel_cross_entropy(logits.clone(), target)
            return bool(calls)

        with mega_adapt.stock(), ThreadPoolExecutor() as pool:
            with mega_adapt.stock():
                assert not ours_ran()
            assert not pool.submit(ours_ran).result()
        with pytest.raises(KeyError), mega_adapt.stock():
            raise KeyError
        assert ours_ran()
        mega_adapt.configure(disable="losses")
        assert not ours_ran()
        mega_adapt.configure(disable="")
        assert ours_ran()

    @pytest.mark.slow_when_interpreted
    def test_functions_configs_and_models_pickle_and_copy(self, kernels):
        initialize_model_parallel()
        model = small_gpt(cross_entropy_loss_fusion=True)
        for function in tensor_parallel.vocab_parallel_cross_entropy, getattr(GPTModel, MODEL_LOSS):
            assert pickle.loads(pickle.dumps(function)) is function
            assert copy.deepcopy(function) is function
        assert pickle.loads(pickle.dumps(model.config)).hidden_size == model.config.hidden_size

        # Stock models hold process groups, which cannot be copied; the copies share them.
        groups = {id(g): g for g in dist.distributed_c10d._world.pg_map}
        shared = dict(groups)

        class SharingGroups(cloudpickle.Pickler):  # stock's layers hold lambdas too
            def persistent_id(self, value):
                if isinstance(value, torch.Tensor):  # on newer torch, Megatron refuses to load one
                    shared[id(value)] = copy.deepcopy(value)
                return id(value) if id(value) in shared else None

        class FindingGroups(pickle.Unpickler):
            persistent_load = staticmethod(shared.get)

        stream = io.BytesIO()
        pickler = SharingGroups(stream)
        pickler.dump(model)
        unpickler = FindingGroups(io.BytesIO(stream.getvalue()))
        for duplicate in copy.deepcopy(model, dict(groups)), unpickler.load():
            with running(kernels):
                assert_same_training(loss_and_gradients(duplicate), loss_and_gradients(model))

    def test_a_config_needs_no_fusion_kind_while_fusion_is_off(self):
        initialize_model_parallel()
        model, (logits, target, _) = small_gpt(), problem(8, 3, VOCAB_SIZE)
        wanted = model.compute_language_model_loss(target.T, logits)
        bare = {"cross_entropy_loss_fusion": False, "batch_invariant_tp_shards": None}
        model.config = types.SimpleNamespace(**bare)
        assert torch.equal(model.compute_language_model_loss(target.T, logits), wanted)
