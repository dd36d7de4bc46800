"""Ways to mix up collectives, hang, or reduce a bucket too early: the true mean, or an error."""

import contextlib
import dataclasses
import inspect
import itertools
import sys
import time
from unittest import mock

import mega_adapt
import pytest
import torch
import torch.distributed as dist
from mega_adapt.patches.grad_buckets import collectives
from megatron.core import parallel_state
from megatron.core.distributed import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    finalize_model_grads,
)
from megatron.core.distributed.param_and_grad_buffer import _ParamAndGradBucketGroup as Group
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.rerun_state_machine import RerunMode

from tests_extend.commons import initialize_model_parallel, status_of
from tests_extend.harness.machine import DEVICE, ON_GPU
from tests_extend.support.buckets import (
    SIZES,
    Known,
    Observed,
    assert_mean,
    backward,
    gradients_for,
    wrap,
)
from tests_extend.support.gpt import tiny_config, tiny_gpt
from tests_extend.unit_tests.common import DistributedTest
from tests_extend.unit_tests.grad_buckets.test_bucket_verdict import (
    FP32_SUMS,
    SHARDED,
    Stage,
    fresh_machine,
    planted,
    stopped_by,
)

START = "_ParamAndGradBucketGroup.start_grad_sync"
METHODS = (
    (Group, "reset"),
    (Group, "register_grad_ready"),
    (Group, "start_grad_sync"),
    (Group, "finish_grad_sync"),
    (DistributedDataParallel, "finish_grad_sync"),
)
TWO_INSTANCES = {**SHARDED, "num_distributed_optimizer_instances": 2}


def lacking(ddp, name, on, *seed, rank=None):
    """A rank's gradients. The ranks in `on` have none for `name`."""
    gradients = gradients_for(ddp, *seed, rank=rank)
    if (dist.get_rank() if rank is None else rank) in on:
        del gradients[name]
    return gradients


def step(ddp, *seed):
    backward(ddp, gradients_for(ddp, *seed))
    ddp.finish_grad_sync()
    assert_mean(ddp, lambda rank: [gradients_for(ddp, *seed, rank=rank)])


class TestUnusedParameters(DistributedTest):
    timeout = 120
    fresh = ON_GPU  # CUDA reads the variable below once

    @pytest.fixture(autouse=True)
    def _streams_run_side_by_side(self, monkeypatch):
        """With one connection, the first test deadlocks, as in test_bucket_deadlock.py."""
        monkeypatch.setenv("CUDA_DEVICE_MAX_CONNECTIONS", "32")

    def test_a_collective_inside_backward_is_not_held_up(self):
        for options in FP32_SUMS, {}, *([] if ON_GPU else [TWO_INSTANCES]):
            instances = options.get("num_distributed_optimizer_instances", 1)
            initialize_model_parallel(num_distributed_optimizer_instances=instances)
            ddp, others = wrap(Known(), overlap_grad_reduce=True, **options), dist.new_group()
            count = torch.ones(1, device=DEVICE)
            ddp.module.first.register_hook(lambda _, c=count, g=others: dist.all_reduce(c, group=g))
            for index, on in enumerate([(), (), (1,), (0,)]):
                backward(ddp, lacking(ddp, "small", on, index))
                ddp.finish_grad_sync()
                assert_mean(ddp, lambda r, a=(ddp, "small", on, index): [lacking(*a, rank=r)])
            assert count.item() == 2**4

    def test_virtual_chunks_do_not_swap_their_buckets(self):
        initialize_model_parallel()

        def train(finish, *lacks):
            chunks = [wrap(Stage(), overlap_grad_reduce=True) for _ in range(2)]
            for on in lacks:
                with Observed() as seen:
                    backward(chunks[1], lacking(chunks[1], "first", on, 1))
                    backward(chunks[0], gradients_for(chunks[0], 0))
                finish(chunks)
                assert_mean(
                    chunks[1], lambda r, on=on: [lacking(chunks[1], "first", on, 1, rank=r)]
                )
                assert_mean(chunks[0], lambda r: [gradients_for(chunks[0], 0, rank=r)])
            return len(seen.collectives)

        def one_by_one(chunks):
            for chunk in chunks:
                chunk.finish_grad_sync()

        assert train(finalize_model_grads, (), (1,), (0,), ()) == 8  # all started in backward
        assert train(one_by_one, (), ()) == 8
        eager, lazy = (wrap(Stage(), overlap_grad_reduce=True) for _ in range(2))
        for _ in range(2):  # a model that never starts in backward lacks nothing
            lazy.zero_grad_buffer()
            with lazy.no_sync():
                lazy(gradients_for(lazy)).backward()
            step(eager)
            lazy.finish_grad_sync()
            assert_mean(lazy, lambda rank: [gradients_for(lazy, rank=rank)])
        with pytest.raises(RuntimeError, match=r"first got no gradient.*finalize_model_grads"):
            train(one_by_one, (), (0, 1))


class TestLateGradients(DistributedTest):
    timeout = 120

    def test_they_are_an_error_wherever_the_sum_would_be_wrong(self):
        initialize_model_parallel()
        for options in {}, FP32_SUMS, {"check_for_nan_in_grad": False}:
            ddp = wrap(Known(), overlap_grad_reduce=True, **options)
            for index in range(2):
                step(ddp, index)
            if dist.get_rank() == 1:
                ddp({"third": gradients_for(ddp)["third"]}).backward()
            who = "third" if dist.get_rank() == 1 else "A parameter on rank 1"
            with pytest.raises(RuntimeError, match=f"{who} got a gradient after.*no_sync"):
                ddp.finish_grad_sync()
            step(ddp, "the next one is clean")

        # Without overlap the finish reduces again, which spoils a shard or a plain sum.
        for options in SHARDED, {"model_options": {"calculate_per_token_loss": True}}:
            ddp = wrap(Known(), **options)
            backward(ddp, gradients_for(ddp))
            ddp.start_grad_sync()
            with pytest.raises(RuntimeError, match="small got a gradient after"):
                ddp(gradients_for(ddp)).backward()


class TestSecondFinish(DistributedTest):
    timeout = 120

    def models_that_it_spoils(self):
        initialize_model_parallel()
        yield wrap(Known(), check_for_nan_in_grad=False, **SHARDED)
        yield wrap(Stage(), {"calculate_per_token_loss": True})
        initialize_model_parallel(expert_model_parallel_size=2)
        yield wrap(Known(experts=("second", "third")))

    def test_it_is_an_error_on_every_rank_unless_the_mean_stays_right(self):
        for ddp in self.models_that_it_spoils():
            for ranks_with_more in (), (1,), (0, 1):
                step(ddp, 0)
                if dist.get_rank() in ranks_with_more:
                    ddp(gradients_for(ddp, 1)).backward()
                with pytest.raises(RuntimeError, match="finished twice"):
                    ddp.finish_grad_sync()
            step(ddp, "the next one is clean")

        initialize_model_parallel()
        ddp = wrap(Stage(), {"calculate_per_token_loss": True})
        backward(ddp, gradients_for(ddp))
        finalize_model_grads([ddp], torch.tensor(3, device=DEVICE))
        with pytest.raises(RuntimeError, match="finished twice"):
            finalize_model_grads([ddp], torch.tensor(3, device=DEVICE))

        ddp = wrap(Known())
        step(ddp, 0)
        ddp(gradients_for(ddp, 1)).backward()
        ddp.finish_grad_sync()
        assert_mean(ddp, lambda rank: [gradients_for(ddp, i, rank=rank) for i in (0, 1)])

    def test_a_script_may_zero_or_write_its_gradients_by_hand(self):
        for ddp in self.models_that_it_spoils():
            for index in range(4):
                gradients = gradients_for(ddp, index)
                loss = ddp(gradients)
                for name, weight in ddp.module.named_parameters():
                    weight.main_grad.data.copy_(gradients[name] * (index % 2))
                if not index % 2:
                    loss.backward()
                ddp.finish_grad_sync()
                assert_mean(ddp, lambda r, a=(ddp, index): [gradients_for(*a, rank=r)])


class TestDeferredEmbeddingGradients(DistributedTest):
    world_size = 4

    def test_they_are_reduced_though_the_schedule_starts_before_they_are_added(self):
        initialize_model_parallel(1, 2)
        replica = parallel_state.get_data_parallel_rank()
        rows = torch.randint(32, (3, 2, 4), generator=torch.Generator().manual_seed(replica))

        def forward_step(data, model):
            tokens = next(data)
            mask = torch.ones(1, 1, 4, 4, dtype=torch.bool, device=DEVICE).triu(1)
            losses = model(tokens, torch.zeros_like(tokens), mask, labels=tokens)
            return losses, lambda losses: (losses.mean(), {})

        def gradients(deferred, overlap):
            torch.manual_seed(0)
            config = tiny_config(
                num_layers=2,
                hidden_size=8,
                pipeline_model_parallel_size=2,
                pipeline_dtype=torch.float32,
                gradient_accumulation_fusion=True,
                defer_embedding_wgrad_compute=deferred,
                finalize_model_grads_func=finalize_model_grads,
            )
            model = tiny_gpt(config, 32, 4, one_layer_spec=True)
            for layer in model.decoder.modules():  # as Transformer Engine's, which never defer
                layer.config = dataclasses.replace(config, defer_embedding_wgrad_compute=False)
            options = DistributedDataParallelConfig(overlap_grad_reduce=overlap)
            ddp = DistributedDataParallel(config, options, model)
            config.no_sync_func = ddp.no_sync
            config.grad_sync_func = ddp.start_grad_sync if deferred else None
            for _ in range(2):
                ddp.zero_grad_buffer()
                get_forward_backward_func()(
                    forward_step_func=forward_step,
                    data_iterator=iter(rows.to(DEVICE)),
                    model=ddp,
                    num_microbatches=3,
                    seq_length=4,
                    micro_batch_size=2,
                )
            return ddp.buffers[0].grad_data

        wanted = gradients(deferred=False, overlap=False)
        for overlap in False, True:
            torch.testing.assert_close(gradients(True, overlap), wanted, rtol=1e-4, atol=1e-6)
        assert status_of(START).ran


class TestOtherLibraries(DistributedTest):
    timeout = 120

    def test_a_method_replaced_between_steps_makes_all_step_aside_until_it_is_back(self):
        initialize_model_parallel(num_distributed_optimizer_instances=2)
        ddp = wrap(Known(), overlap_grad_reduce=True, **TWO_INSTANCES)

        def verdicts_in_two_steps():
            with Observed() as seen:
                for index in range(2):
                    step(ddp, index)
            return sum(sent.elements == 1 for sent in seen.collectives)

        for owner, name in METHODS:
            assert verdicts_in_two_steps() == 2
            stock = inspect.unwrap(getattr(owner, name))
            with mock.patch.object(owner, name, lambda *a, stock=stock, **k: stock(*a, **k)):
                assert verdicts_in_two_steps() == 2, name
                assert status_of(START).state == "displaced"

    @pytest.mark.parametrize("stages", [1, 2])
    @pytest.mark.parametrize("alone", [0, 1])
    @pytest.mark.slow_but("1-1", "0-2")
    def test_a_method_replaced_on_one_rank_leaves_no_rank_waiting(self, stages, alone):
        initialize_model_parallel(1, stages)
        home = sys.modules[finalize_model_grads.__module__]
        targets = *METHODS, (home, "finalize_model_grads")
        for (owner, name), overlap in itertools.product(targets, (True, False)):
            stock = inspect.unwrap(getattr(owner, name))
            replaced = mock.patch.object(owner, name, lambda *a, stock=stock, **k: stock(*a, **k))
            with replaced if dist.get_rank() == alone else contextlib.nullcontext():
                chunks = [wrap(Stage(), overlap_grad_reduce=overlap) for _ in range(2)]
                for index in range(3):
                    for place, chunk in enumerate(chunks):
                        backward(chunk, gradients_for(chunk, index, place))
                    home.finalize_model_grads(chunks)
                    for place, chunk in enumerate(chunks):
                        seed = chunk, index, place
                        assert_mean(chunk, lambda rank, s=seed: [gradients_for(*s, rank=rank)])
                assert (status_of(START).state == "displaced") == (dist.get_rank() == alone)
                backward(chunks[0], planted(chunks[0], "third", 1 - alone))
                backward(chunks[1], gradients_for(chunks[1]))
                with pytest.raises(RuntimeError, match="found NaN"):
                    home.finalize_model_grads(chunks)

    @pytest.mark.parametrize("verify", [0, 2])
    def test_a_helper_patched_on_one_rank_is_called_there(self, verify):
        initialize_model_parallel()
        mega_adapt.configure(verify=verify)
        home = sys.modules[Group.__module__]
        for owner, name in (home, "shard_buffer"), (Group, "check_grads"):
            calls, stock = [], getattr(owner, name)

            def counted(*args, calls=calls, stock=stock, **kwargs):
                calls.append(None)
                return stock(*args, **kwargs)

            with mock.patch.object(owner, name, counted if dist.get_rank() else stock):
                ddp = wrap(Known(), **SHARDED)
                for index in range(3):
                    step(ddp, index)
            assert bool(calls) == (name in status_of(START).reason) == bool(dist.get_rank())

    def test_a_step_ends_at_reset_whatever_becomes_of_megatrons_counts(self):
        initialize_model_parallel()
        ddp = wrap(Known(), **SHARDED)
        backward(ddp, gradients_for(ddp))
        ddp.start_grad_sync()
        for group in ddp.bucket_groups:  # as restoring a snapshot would
            group.per_param_grad_ready_counts = dict(group.per_param_grad_ready_counts)
        ddp.finish_grad_sync()
        assert_mean(ddp, lambda rank: [gradients_for(ddp, rank=rank)])

    def test_a_reduction_over_a_proxy_is_awaited(self):
        from tests_extend.unit_tests.every_feature.test_frameworks import proxy_every_group

        proxy_every_group()
        initialize_model_parallel()
        ddp = wrap(Known(), overlap_grad_reduce=True, check_for_nan_in_grad=False)
        for index in range(3):
            time.sleep(0.3 * dist.get_rank())
            step(ddp, index)


def test_a_release_whose_start_has_a_new_step_is_left_to_stock():
    def start_grad_sync(self):
        self.check_grads()
        getattr(self, "ready_event", None).synchronize()

    assert "uses ready_event, synchronize," in collectives.why_stock(None, start_grad_sync)
    assert not collectives._unknown_names(Group.start_grad_sync)


@pytest.mark.skipif(not ON_GPU, reason="needs a GPU")
class TestStreamsAndGraphs(DistributedTest):
    timeout = 120

    def test_a_bucket_that_waited_its_turn_also_waits_for_the_stream_that_filled_it(self):
        initialize_model_parallel()
        ddp = wrap(Known(), overlap_grad_reduce=True)
        for index in range(2):
            step(ddp, index)
        ddp.zero_grad_buffer()
        gradients, side = gradients_for(ddp), torch.cuda.Stream()
        torch.cuda.synchronize()
        for name in SIZES:  # the last in turn comes first, as Transformer Engine's late ones may
            with torch.cuda.stream(side) if name == "first" else contextlib.nullcontext():
                if name == "first":
                    torch.cuda._sleep(10**9)
                weight = getattr(ddp.module, name)
                weight.grad = gradients[name]
                ddp._make_backward_post_hook(weight)()
        ddp.finish_grad_sync()
        torch.cuda.synchronize()
        assert_mean(ddp, lambda rank: [gradients_for(ddp, rank=rank)])

    def test_a_replay_asks_the_rerun_machine_as_it_is_then(self):
        initialize_model_parallel()
        if not hasattr(fresh_machine(), "capture_deferred_validations"):
            pytest.skip("this release cannot capture its check")
        modes = RerunMode.DISABLED, RerunMode.VALIDATE_RESULTS
        for at_capture, at_replay in itertools.permutations(modes):
            machine, stream, graph = fresh_machine(), torch.cuda.Stream(), torch.cuda.CUDAGraph()
            with torch.cuda.stream(stream):
                ddp = wrap(Known(), overlap_grad_reduce=True, **FP32_SUMS)
                inputs = gradients_for(ddp)
                for index in range(2):
                    step(ddp, index)
            machine.first_iteration_complete = True
            machine.set_mode(at_capture)
            capture = torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local")
            with capture, machine.capture_deferred_validations(""):
                backward(ddp, inputs)
                ddp.finish_grad_sync()
            graph.replay()
            assert_mean(ddp, lambda rank, ddp=ddp: [gradients_for(ddp, rank=rank)])
            torch._foreach_copy_(list(inputs.values()), list(planted(ddp, "third", 1).values()))
            machine.set_mode(at_replay)
            runs, reruns = 0, at_replay == RerunMode.VALIDATE_RESULTS
            with contextlib.nullcontext() if reruns else stopped_by(1):
                while machine.should_run_forward_backward(None):
                    runs += 1
                    graph.replay()
                    machine.run_deferred_validations("")
            assert runs == 1 + reruns
