"""`verify=N`: it passes what is right, names what we correct, and stops what is wrong."""

import contextlib
import random
import re
from unittest import mock

import mega_adapt
import pytest
import torch
import torch.distributed as dist
from mega_adapt.ops import buckets
from mega_adapt.ops.loss import rows
from mega_adapt.patches.losses import verifying
from torch.utils.checkpoint import checkpoint

from tests_extend.commons import initialize_model_parallel, status_of
from tests_extend.harness.machine import DEVICE
from tests_extend.support.buckets import Known, Observed, backward, bare_group, gradients_for, wrap
from tests_extend.support.models import loss_and_gradients, small_gpt
from tests_extend.support.reference import DTYPES, problem
from tests_extend.unit_tests.common import DistributedTest
from tests_extend.unit_tests.grad_buckets.test_bucket_reduction import (
    FP32_SUMS,
    MODES,
    SHARDED,
    START,
    assert_equal,
    train,
)
from tests_extend.unit_tests.losses.test_loss_functions import FUSED, PLAIN, fused, on_shard, plain

SUM = "_ReduceScatterWithFP32AccumulationWorkHandle.wait"


def compared(name):
    return re.findall(r"(\w+) within", status_of(name).verified)


def corrections(name):
    return re.findall(r"corrected on purpose: ([^;]+)", status_of(name).verified)


@contextlib.contextmanager
def spoiling(module, name, spoil, rank=1):
    """Plants a fault in our code, on one rank. `spoil` gets the result and the arguments."""
    original = getattr(module, name)

    def spoiled(*args, **kwargs):
        result = original(*args, **kwargs)
        if dist.get_rank() == rank:
            spoil(result, *args)
        return result

    with mock.patch.object(module, name, spoiled):
        yield


def stops(what, feature):
    message = f"the {what} of .* differ from stock's .* MEGA_ADAPT_DISABLE={feature}"
    return pytest.raises(mega_adapt.PatchError, match=message)


class TestLosses(DistributedTest):
    world_size = 2

    @pytest.mark.parametrize("fusion", [False, True])
    def test_a_model_gets_the_same_bits_and_still_reuses_its_logits(self, fusion):
        initialize_model_parallel(2)
        model = small_gpt(cross_entropy_loss_fusion=fusion, cross_entropy_fusion_impl="native")
        name = FUSED if fusion else PLAIN
        unverified = loss_and_gradients(model)
        assert status_of(name).verified == ""
        mega_adapt.configure(verify=1)
        assert_equal(loss_and_gradients(model), unverified)
        assert compared(name) == ["losses", "gradients"]
        assert f"{name}: losses within" in mega_adapt.status().table()
        assert status_of("compute_language_model_loss").reason == ""

    def test_only_the_first_calls_run_stock_and_the_next_one_reports(self):
        initialize_model_parallel(2)
        mega_adapt.configure(verify=2)
        sent = []
        with mock.patch("logging.Logger.warning") as warning:
            for _ in range(4):
                with Observed() as seen:
                    on_shard(plain, *problem(3, 2, 64))
                sent.append((len(seen.collectives) > 3, warning.call_count))
        assert sent == [(True, 0), (True, 0), (False, 1), (False, 1)]

    @pytest.mark.slow_when_interpreted
    def test_random_calls_raise_no_false_alarm(self, kernels):
        mega_adapt.configure(verify=1000)
        draw = random.Random(0)
        for ranks in 1, 2:
            initialize_model_parallel(ranks)
            for _ in range(12):
                width = draw.choice([4, 6, 64, 2000])
                logits, target, upstream = problem(3, 2, width, dtype=draw.choice(DTYPES))
                logits = logits * draw.choice([0.01, 1, 10, 300])
                upstream = upstream * draw.choice([0, 1e-6, 1, 1e5])
                smoothing = draw.choice([0, 0, 0.1, 0.9])
                if not smoothing:
                    logits[0, 0, (target[0, 0] + 1) % width] = -torch.inf
                    logits[0, 1, 0] = draw.choice([0, torch.nan])
                with mock.patch.object(verifying, "PIECE", draw.choice([1, 4 * width, 2**24])):
                    on_shard(plain, logits, target, upstream, label_smoothing=smoothing)
        assert compared(PLAIN) == ["losses", "gradients"]

    def test_each_correction_is_reported_when_it_first_matters(self):
        mega_adapt.configure(verify=100)
        initialize_model_parallel(1)
        logits, target, upstream = problem(3, 2, 64)
        on_shard(plain, logits, target, upstream, label_smoothing=0.1)
        assert corrections(PLAIN) == []
        on_shard(plain, 100 * logits, target, upstream, label_smoothing=0.1)
        initialize_model_parallel(2)
        on_shard(plain, logits, target.where(target % 2 == 0, -1), upstream)
        on_shard(plain, logits, target, upstream, label_smoothing=0.1)
        loss_and_gradients(small_gpt(parallel_output=False))
        assert corrections(PLAIN) == [
            "smoothing stays finite",
            "negative labels are ignored",
            "smoothing covers the whole vocabulary",
            "gathered logits are counted once",
        ]
        with mega_adapt.stock():
            _, gradient = on_shard(fused, logits, target, upstream)
        on_shard(fused, logits, target, upstream)
        rounds = torch.equal(gradient, gradient.bfloat16().float())
        assert corrections(FUSED) == ["gradients are not rounded to bf16"] * rounds

    @pytest.mark.parametrize("smoothing", [0, 0.1], ids=["plain", "under a correction"])
    def test_a_fault_on_one_rank_stops_both(self, smoothing):
        initialize_model_parallel(2)
        mega_adapt.configure(verify=100)
        faults = [
            ("losses", "combine", lambda result, *_: result[0][-1].mul_(1.001)),
            ("losses", "combine", lambda result, *_: result[0][-1].fill_(torch.nan)),
            ("gradients", "gradient", lambda result, *_: result[-1, -1].mul_(1.001)),
        ]
        for what, name, spoil in faults:
            with spoiling(rows, name, spoil), stops(what, "losses"):
                on_shard(plain, *problem(3, 2, 64), label_smoothing=smoothing)

    def test_a_gradient_written_over_a_models_logits_is_the_one_compared(self):
        initialize_model_parallel(2)
        mega_adapt.configure(verify=1)
        fault = spoiling(rows, "gradient", lambda result, *_: result.mul_(1.001))
        with fault, stops("gradients", "losses"):
            loss_and_gradients(small_gpt())

    def test_evaluation_recomputation_and_a_second_backward(self):
        initialize_model_parallel(2)
        mega_adapt.configure(verify=2)
        logits, target, _ = problem(3, 2, 64)
        with torch.inference_mode():
            plain(logits, target)
        assert compared(PLAIN) == ["losses"]
        loss = checkpoint(plain, logits.requires_grad_(), target, use_reentrant=False).sum()
        loss.backward(retain_graph=True)
        loss.backward()
        assert compared(PLAIN) == ["losses", "gradients"]

    def test_calls_on_a_group_of_its_own_do_not_put_a_rank_out_of_step(self):
        mega_adapt.configure(verify=1)
        initialize_model_parallel(1)
        if dist.get_rank() == 0:
            on_shard(plain, *problem(3, 2, 64))
        initialize_model_parallel(2)
        on_shard(plain, *problem(3, 2, 64))
        assert compared(PLAIN) == ["losses", "gradients"]

    def test_a_compiled_call_says_that_it_was_not_verified(self):
        initialize_model_parallel(1)
        mega_adapt.configure(verify=1)
        logits, target, _ = problem(3, 2, 64)
        torch.compile(plain, backend="eager", fullgraph=True)(logits, target)
        row = status_of(PLAIN)
        assert (row.verified, row.reason) == ("", "not verified under torch.compile")

    def test_ranks_that_differ_are_refused(self):
        mega_adapt.configure(verify=dist.get_rank())
        with pytest.raises(mega_adapt.PatchError, match=r"rank 1: .*verify=1"):
            initialize_model_parallel()


class TestBucketModes(DistributedTest):
    world_size = 4

    @pytest.mark.slow
    def test_every_mode_equals_stock_and_is_left_unchanged(self):
        for mode, (layout, module_options, options) in MODES.items():
            initialize_model_parallel(**layout)
            instances = layout.get("num_distributed_optimizer_instances", 1)
            options = {"num_distributed_optimizer_instances": instances, **options}
            for overlap in False, True:
                results = []
                for calls in 0, 2:
                    mega_adapt.configure(verify=calls)
                    ddp = wrap(Known(**module_options), overlap_grad_reduce=overlap, **options)
                    results.append(train(ddp, steps=2, microbatches=1))
                torch.testing.assert_close(*results, rtol=0, atol=0, msg=mode)
        assert re.fullmatch(r"gradients within 0, norms within \S+", status_of(START).verified)
        assert status_of(SUM).verified == "sums within 0"


class TestBuckets(DistributedTest):
    world_size = 2

    @pytest.mark.parametrize("overlap", [False, True])
    def test_a_wrong_scale_stops_the_first_steps_only(self, overlap):
        initialize_model_parallel()
        mega_adapt.configure(verify=2)

        def scaling(_, gradient, scale):
            gradient.mul_(1.01)

        def step(ddp):
            backward(ddp, gradients_for(ddp))
            ddp.finish_grad_sync()

        for options in {}, SHARDED:
            late, early = (wrap(Known(), overlap_grad_reduce=overlap, **options) for _ in range(2))
            train(late, steps=2)
            train(early, steps=1)
            with spoiling(buckets, "scale_and_square", scaling):
                step(late)
                with stops("gradients", "grad_buckets"):
                    step(early)

    def test_a_wrong_norm_or_sum_stops_the_run(self):
        mega_adapt.configure(verify=1)
        faults = [
            ("sums", "sum_rows", lambda _, parts, out: out[-1].add_(0.5)),
            ("norms", "scale_and_square", lambda squares, *_: squares.mul_(1.01)),
        ]
        for what, name, spoil in faults:
            gradient = torch.ones(64, device=DEVICE)
            group = bare_group(gradient, check_for_nan_in_grad=True, **FP32_SUMS)
            with spoiling(buckets, name, spoil, dist.get_rank()), stops(what, "grad_buckets"):
                group.start_grad_sync()

    def test_a_nan_is_still_reported_as_a_nan(self):
        initialize_model_parallel()
        mega_adapt.configure(verify=1)
        ddp = wrap(Known())
        gradients = gradients_for(ddp)
        gradients["third"][5] = torch.nan if dist.get_rank() else 1
        backward(ddp, gradients)
        with pytest.raises(RuntimeError, match="found NaN"):
            ddp.finish_grad_sync()
        assert compared(START) == ["norms", "gradients"]

    def test_an_fp16_norm_that_stock_would_call_inf_is_a_correction(self):
        mega_adapt.configure(verify=1)
        gradient = torch.full((64,), 3e4, dtype=torch.float16, device=DEVICE)
        bare_group(gradient, scale=0.5, check_for_nan_in_grad=True).finish_grad_sync()
        assert corrections(START) == ["an fp16 norm does not overflow"]
