"""Megatron's two loss functions, called directly."""

import functools
import importlib
import inspect

import mega_adapt
import pytest
import torch
import torch.distributed as dist
from megatron.core import parallel_state, tensor_parallel

from tests_extend.commons import initialize_model_parallel, status_of
from tests_extend.support.reference import (
    DTYPES,
    assert_matches,
    assert_same_on_all_ranks,
    differentiate,
    expected,
    kernel_calls,
    problem,
    running,
    shard,
)
from tests_extend.unit_tests.common import DistributedTest

PLAIN, FUSED = "vocab_parallel_cross_entropy", "fused_vocab_parallel_cross_entropy"


def plain(*args, **kwargs):
    return tensor_parallel.vocab_parallel_cross_entropy(*args, **kwargs)


def fused(logits, target):
    module = importlib.import_module("megatron.core.fusions.fused_cross_entropy")
    return getattr(module, FUSED)(logits, target, parallel_state.get_tensor_model_parallel_group())


def skip_without(parameter):
    if parameter not in inspect.signature(tensor_parallel.vocab_parallel_cross_entropy).parameters:
        pytest.skip(f"this Megatron has no {parameter}")


def on_shard(function, logits, target, upstream, **options):
    mine = shard(logits, parallel_state.get_tensor_model_parallel_group()).clone()
    return differentiate(lambda x: function(x, target, **options), mine, upstream)


class EditingEntropy(torch.autograd.Function):
    """Its backward shifts the logits in place and shifts them back, as RL frameworks' do."""

    @staticmethod
    def forward(ctx, logits):
        ctx.save_for_backward(logits)
        return torch.distributions.Categorical(logits=logits.float()).entropy()

    @staticmethod
    def backward(ctx, upstream):
        (logits,) = ctx.saved_tensors
        p = logits.float().softmax(-1)
        mean = (p * logits).sum(-1, keepdim=True).to(logits.dtype)
        gradient = -p * logits.sub_(mean) * upstream[..., None]
        logits.add_(mean)  # which restores them only up to a rounding
        return gradient.to(logits.dtype)


class TestTwoShards(DistributedTest):
    world_size = 2

    def test_both_functions_ignore_negative_labels_and_keep_the_callers_logits(self, kernels):
        initialize_model_parallel(2)
        for function in plain, fused:
            for dtype in DTYPES:
                logits, target, upstream = problem(3, 2, 64, dtype=dtype)
                target[0] = torch.tensor([-1, -100])
                wanted = expected(logits, target.where(target >= 0, -100), upstream)
                mine = shard(logits, dist.group.WORLD).clone()
                with running(kernels):
                    actual = differentiate(
                        functools.partial(function, target=target), mine, upstream
                    )
                assert_matches(actual, wanted, dist.group.WORLD)
                assert torch.equal(mine, shard(logits, dist.group.WORLD))
        assert status_of(PLAIN).ran
        assert status_of(FUSED).ran

    def test_smoothing_is_stocks_at_tp1_on_every_rank_and_stays_finite(self, kernels):
        inputs = problem(3, 2, 64)
        initialize_model_parallel(1)
        with mega_adapt.stock():
            stock_at_tp1 = on_shard(plain, *inputs, label_smoothing=0.1)
        initialize_model_parallel(2)
        with running(kernels):
            ours = on_shard(plain, *inputs, label_smoothing=0.1)
        assert_matches(ours, stock_at_tp1, dist.group.WORLD)
        assert_same_on_all_ranks(ours[0], dist.group.WORLD)

        inputs[0][0, 0, 3] += 105 + inputs[0].max()
        wanted = expected(*inputs, label_smoothing=0.1 * 64 / 63)
        assert_matches(on_shard(plain, *inputs, label_smoothing=0.1), wanted, dist.group.WORLD)
        with mega_adapt.stock():
            assert not on_shard(plain, *inputs, label_smoothing=0.1)[0].isfinite().all()

    def test_16_bit_logits_may_be_edited_before_backward_as_on_stock(self, kernels):
        initialize_model_parallel(2)
        edits = [
            lambda x: x.div_(0.7),  # a temperature, for a second loss
            lambda x: x.detach()[1].zero_(),
            lambda x: x.data.zero_(),  # unseen by autograd, as a kernel's write is
        ]
        compiled = torch.compile(plain, fullgraph=True, backend="aot_eager")
        for function, dtype in (
            (plain, torch.bfloat16),
            (fused, torch.float16),
            (compiled, torch.bfloat16),
        ):
            for edit in edits:
                logits, target, upstream = problem(3, 2, 64, dtype=dtype)
                leaf = shard(logits, dist.group.WORLD).clone().requires_grad_()
                with running(kernels):
                    loss = function(mine := leaf * 1, target)
                    edit(mine)
                    loss.backward(upstream)
                wanted = expected(logits, target, upstream)
                assert_matches((loss.detach(), leaf.grad), wanted, dist.group.WORLD)

    def test_a_given_group_wins_over_the_global_one(self):
        skip_without("tp_group")
        initialize_model_parallel(1)
        logits, target, upstream = problem(4, 64)
        group = dist.group.WORLD
        actual = differentiate(
            lambda x: plain(x, target, 0.0, group), shard(logits, group), upstream
        )
        assert_matches(actual, expected(logits, target, upstream), group)
        assert status_of(PLAIN).ran


class TestOneRank(DistributedTest):
    world_size = 1

    def test_keywords_work_and_the_labels_may_be_refilled_before_backward(self, kernels):
        initialize_model_parallel()
        logits, target, upstream = problem(4, 64)
        wanted = expected(logits, target, upstream)
        with running(kernels):
            loss = plain(target=target, vocab_parallel_logits=logits.requires_grad_())
            target.zero_()
            loss.backward(upstream)
        assert_matches((loss.detach(), logits.grad), wanted)

    def test_an_entropy_that_edits_the_logits_in_backward_gets_both_gradients(self, kernels):
        initialize_model_parallel()
        logits, target, upstream = problem(3, 2, 64, dtype=torch.bfloat16)
        alone = differentiate(EditingEntropy.apply, logits.clone(), upstream)[1]
        for order in 1, -1:
            mine = logits.clone()  # two leaves on one tensor, to see each gradient alone
            views = {name: mine.detach().requires_grad_() for name in ("loss", "entropy")}
            terms = {
                "loss": functools.partial(plain, target=target),
                "entropy": EditingEntropy.apply,
            }
            with running(kernels):
                results = {name: terms[name](views[name]) for name in list(terms)[::order]}
                found = torch.autograd.grad(sum(results.values()), list(views.values()), upstream)
            assert_matches((results["loss"].detach(), found[0]), expected(logits, target, upstream))
            assert torch.equal(found[1], alone)

    def test_backward_twice_through_a_copy_and_a_loss_that_is_masked_in_place(self, kernels):
        initialize_model_parallel()
        logits, target, upstream = problem(3, 2, 64, dtype=torch.bfloat16)
        wanted = expected(logits, target, upstream)
        loss = plain(logits.requires_grad_(), target).mul_(1)
        for retain in True, False:
            (gradient,) = torch.autograd.grad(loss, logits, upstream, retain_graph=retain)
            assert_matches((loss.detach(), gradient), wanted)

    def test_bad_calls_raise(self):
        initialize_model_parallel()
        logits, target, _ = problem(4, 64)
        with pytest.raises(ValueError, match="same shape"):
            plain(logits, target[:2])
        with pytest.raises(ValueError, match="label_smoothing"):
            plain(logits, target, 1.0)
        for args, kwargs in [(), {}], [(target,), {"target": target}], [(target,), {"typo": 1}]:
            with pytest.raises(TypeError, match=PLAIN):
                plain(logits, *args, **kwargs)

    @pytest.mark.parametrize("cause", ["float64", "batch-invariant", "batch_invariant_tp_shards"])
    def test_what_we_leave_to_stock_is_on_record(self, cause, monkeypatch):
        initialize_model_parallel()
        logits, target, upstream = problem(4, 64)
        options = {}
        if cause == "float64":
            logits = logits.double()
        elif cause == "batch-invariant":
            module = "megatron.core.transformer.custom_layers.batch_invariant_kernels"
            monkeypatch.setattr(f"{module}.is_batch_invariant_mode_enabled", lambda: True)
        else:
            skip_without(cause)
            options[cause] = 1
        with kernel_calls("torch") as torch_calls, kernel_calls("triton") as triton_calls:
            loss = plain(logits.clone(), target, **options)
        torch.testing.assert_close(loss, expected(logits, target, upstream)[0].float())
        assert not torch_calls + triton_calls
        assert not status_of(PLAIN).ran
        assert cause in status_of(PLAIN).reason

    def test_compiled_calls_follow_stock_blocks_and_show_in_the_status(self, kernels):
        initialize_model_parallel()
        logits, target, upstream = problem(4, 64)
        target[0] = -100
        function = tensor_parallel.vocab_parallel_cross_entropy
        compiled = torch.compile(function, fullgraph=True, backend="aot_eager")
        with running(kernels):
            assert_matches(
                on_shard(compiled, logits, target, upstream), expected(logits, target, upstream)
            )
        assert status_of(PLAIN).ran
        with mega_adapt.stock():
            assert torch.compile(function, backend="eager")(logits.clone(), target)[0] != 0
