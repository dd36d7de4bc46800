"""The check for NaN, inf and large gradients: when it reads, what it says, and whom it stops."""

import contextlib
import logging
import math
from unittest import mock

import mega_adapt
import pytest
import torch
import torch.distributed as dist
from megatron.core import parallel_state, rerun_state_machine
from megatron.core.distributed import finalize_model_grads
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.rerun_state_machine import RerunMode

from tests_extend.commons import initialize_model_parallel, status_of
from tests_extend.harness.machine import DEVICE, ON_GPU
from tests_extend.support.buckets import (
    Known,
    Observed,
    assert_mean,
    backward,
    bare_group,
    gradients_for,
    random_gradient,
    wrap,
)
from tests_extend.unit_tests.common import DistributedTest

SHARDED = {"use_distributed_optimizer": True}
FP32_SUMS = {**SHARDED, "reduce_scatter_with_fp32_accumulation": True}
# In the order of backward.
BUCKET_OF = {"small": 0, "fourth": 0, "third": 1, "second": 2, "first": 3}


def planted(ddp, name, rank, value=math.nan):
    gradients = gradients_for(ddp)
    if dist.get_rank() == rank:
        gradients[name][-1] = value
    return gradients


def stopped_by(rank, kind="NaN"):
    return pytest.raises(RuntimeError, match=rf"Rank {rank}\b.*found {kind} in local grad norm")


def optimizer_for(ddp, **options):
    sharded = ddp.ddp_config.use_distributed_optimizer
    config = OptimizerConfig(lr=0.1, clip_grad=0.0, use_distributed_optimizer=sharded, **options)
    return get_megatron_optimizer(config, [ddp])


def weights(ddp):
    return torch.cat([weight.detach() for weight in ddp.parameters()])


def fresh_machine(mode=RerunMode.DISABLED, **options):
    rerun_state_machine.destroy_rerun_state_machine()
    rerun_state_machine.initialize_rerun_state_machine(mode=mode, **options)
    return rerun_state_machine.get_rerun_state_machine()


@contextlib.contextmanager
def validations():
    """Lists (message, norm, tolerance, fatal) for each call of `validate_result`."""
    machine, calls = rerun_state_machine.get_rerun_state_machine(), []
    with mock.patch.object(machine, "validate_result", wraps=machine.validate_result) as validate:
        yield calls
    for given in (call.kwargs for call in validate.mock_calls):
        calls.append((given["message"], float(given["result"]), given["tolerance"], given["fatal"]))


@contextlib.contextmanager
def forbidding_syncs():
    if ON_GPU:
        torch.cuda.set_sync_debug_mode("error")
    with Observed() as seen:
        yield
    if ON_GPU:
        torch.cuda.set_sync_debug_mode("default")
    assert seen.reads == 0


class Stage(Known):
    """What `finalize_model_grads` and the pipeline schedules expect of a model chunk."""

    pre_process = post_process = share_embeddings_and_output_weights = False
    position_embedding_type = "none"

    def set_input_tensor(self, tensor):
        pass


class TestEightRanks(DistributedTest):
    world_size = 8

    @pytest.mark.parametrize("options", [{}, SHARDED], ids=["all_reduce", "distributed_optimizer"])
    @pytest.mark.slow_but("distributed_optimizer")
    def test_a_nan_on_one_rank_in_any_bucket_leaves_every_ranks_weights(self, options):
        initialize_model_parallel()
        ddp = wrap(Known(), overlap_grad_reduce=True, **options)
        optimizer = optimizer_for(ddp)

        def step(gradients):
            backward(ddp, gradients)
            ddp.finish_grad_sync()
            optimizer.step()

        before = weights(ddp)
        for culprit, (name, bucket) in enumerate(BUCKET_OF.items(), start=3):
            with stopped_by(culprit) as raised:
                step(planted(ddp, name, culprit))
            told = [str(raised.value), *getattr(raised.value, "__notes__", [])]
            assert f"bucket #{bucket}" in told[-1]
            assert (name in told[-1]) == (dist.get_rank() == culprit)
            assert torch.equal(weights(ddp), before)
        step(gradients_for(ddp))
        assert (weights(ddp) != before).all()
        assert weights(ddp).isfinite().all()

    def test_every_stage_and_chunk_learns_it_from_one_all_reduce(self):
        initialize_model_parallel(2, 2, expert_model_parallel_size=2, expert_tensor_parallel_size=1)
        chunks = [wrap(Stage(experts=("third",)), overlap_grad_reduce=True) for _ in range(2)]
        # Stands in for the sums over other axes that follow, which need a real model.
        later = {"_allreduce_word_embedding_grads", "_allreduce_position_embedding_grads"}
        megatron = finalize_model_grads.__wrapped__.__globals__
        for culprit, chunk, name in (None, 0, "first"), (0, 0, "third"), (7, 1, "first"):
            for index, ddp in enumerate(chunks):
                backward(ddp, planted(ddp, name, culprit if index == chunk else None, math.inf))
            outcome = contextlib.nullcontext() if culprit is None else stopped_by(culprit, "Inf")
            after = {function: mock.Mock() for function in later}
            with mock.patch.dict(megatron, after), Observed() as seen, outcome:
                finalize_model_grads(chunks)
            assert [sent for sent in seen.collectives if sent.elements == 1] == [
                ("allreduce_", 8, 1)
            ]
            assert all(function.called == (culprit is None) for function in after.values())
        backward(chunks[0], planted(chunks[0], "first", 2))
        with stopped_by(2):  # in a loop of the user's own
            chunks[0].finish_grad_sync()


class TestFourRanks(DistributedTest):
    world_size = 4

    def test_a_module_on_one_stage_does_not_wait_for_the_others(self):
        initialize_model_parallel(1, 2)
        if parallel_state.is_pipeline_last_stage():
            ddp = wrap(Known())
            backward(ddp, planted(ddp, "first", 3))
            with stopped_by(3):
                ddp.finish_grad_sync()

    def test_a_model_on_some_of_the_ranks_does_not_wait_for_the_others(self):
        initialize_model_parallel()
        pair = dist.new_group([1, 2])
        alone = [dist.new_group([rank]) for rank in range(4)][dist.get_rank()]
        if dist.get_rank() in (1, 2):
            groups = ProcessGroupCollection(
                dp=pair, dp_cp=pair, expt_dp=pair, tp=alone, pp=alone, ep=alone
            )
            ddp = wrap(Known(), pg_collection=groups, overlap_grad_reduce=True)
            backward(ddp, planted(ddp, "first", 2))
            with stopped_by(2):
                ddp.finish_grad_sync()

    def test_a_bare_group_reports_by_the_end_of_its_own_finish(self):
        for options in {}, SHARDED, FP32_SUMS:
            for overlap in False, True:
                gradient = random_gradient(64, torch.bfloat16)
                gradient[0] = -math.inf if dist.get_rank() == 1 else 0
                group = bare_group(
                    gradient, overlap_grad_reduce=overlap, check_for_nan_in_grad=True, **options
                )
                group.start_grad_sync()
                with stopped_by(1, "Inf"):
                    group.finish_grad_sync()


class TestTwoRanks(DistributedTest):
    @pytest.mark.parametrize("options", [{}, FP32_SUMS], ids=["all_reduce", "fp32_accumulation"])
    def test_backward_never_waits_and_the_machine_gets_stocks_calls(self, options):
        initialize_model_parallel()
        ddp = wrap(Known(), overlap_grad_reduce=True, check_for_large_grads=True, **options)
        gradients = gradients_for(ddp)
        with mega_adapt.stock(), validations() as stock:
            backward(ddp, gradients)
            ddp.finish_grad_sync()
        for _ in range(2):  # before and after the ranks agree on an order
            with validations() as early, forbidding_syncs():
                backward(ddp, gradients)
            with validations() as ours, Observed() as seen:
                ddp.finish_grad_sync()
            assert (early, len(ours)) == ([], 3 * 4)
            assert ours == [(text, pytest.approx(norm), *rest) for text, norm, *rest in stock]
            assert ours[-1][1] == pytest.approx(gradients["first"].double().norm().item())
            assert [sent.elements for sent in seen.collectives] == [1]
        with mega_adapt.stock(), Observed() as seen:
            backward(ddp, gradients)
        assert seen.reads == 3 * 4  # so we would have seen them
        ddp.finish_grad_sync()

    def test_the_culprit_raises_stocks_error_and_alone_enters_the_tracker_file(self, tmp_path):
        initialize_model_parallel()
        tracker = tmp_path / f"rejected{dist.get_rank()}"
        fresh_machine(result_rejected_tracker_filename=str(tracker))
        ddp, errors = wrap(Known()), []
        for block, culprit in (mega_adapt.stock(), dist.get_rank()), (contextlib.nullcontext(), 1):
            tracker.write_text("")
            with block:
                backward(ddp, planted(ddp, "third", culprit))
                with stopped_by(culprit) as raised:
                    ddp.finish_grad_sync()
            errors.append(str(raised.value))
        assert (errors[0] == errors[1]) == ("found NaN" in tracker.read_text()) == dist.get_rank()

    def test_a_large_gradient_is_a_warning_as_in_stock(self):
        initialize_model_parallel()
        machine = fresh_machine()
        machine.large_value_counts["grads"], machine.max_values["grads"] = 100, 60.0
        ddp = wrap(Known(), check_for_large_grads=True)
        backward(ddp, planted(ddp, "first", 1, 1e4))
        with mock.patch.object(logging.getLogger(rerun_state_machine.__name__), "warning") as warn:
            ddp.finish_grad_sync()
        assert ("unexpected large grads" in str(warn.mock_calls)) == (dist.get_rank() == 1)

    def test_a_validating_machine_reruns_the_step_and_exits_on_every_rank(self):
        initialize_model_parallel()
        machine = fresh_machine(RerunMode.VALIDATE_RESULTS)
        ddp = wrap(Known(), overlap_grad_reduce=True)
        for culprit, wanted_runs in (None, 1), (1, 2):
            runs = 0
            while machine.should_run_forward_backward(None):
                runs += 1
                backward(ddp, planted(ddp, "second", culprit))
                ddp.finish_grad_sync()
            _, exits, _ = machine.should_checkpoint_and_exit()
            assert (runs, exits) == (wanted_runs, culprit is not None)
        assert (machine.failed_validation_call is not None) == (dist.get_rank() == 1)

    @pytest.mark.parametrize("mode", ["validate_results", "report_determinism_stats"])
    def test_where_the_machine_lets_a_nan_pass_we_do_not(self, mode):
        initialize_model_parallel()
        fresh_machine(RerunMode(mode)).should_run_forward_backward(None)
        ddp = wrap(Known())
        backward(ddp, planted(ddp, "second", 0))
        with stopped_by(0):
            ddp.finish_grad_sync()

    @pytest.mark.parametrize("options", [{}, SHARDED], ids=["all_reduce", "distributed_optimizer"])
    def test_an_fp16_overflow_skips_the_step_and_lowers_the_loss_scale(self, options):
        initialize_model_parallel()
        module = Known(torch.float16)
        ddp = wrap(module, overlap_grad_reduce=True, check_for_nan_in_grad=False, **options)
        optimizer = optimizer_for(
            ddp, fp16=True, params_dtype=torch.float16, initial_loss_scale=4.0, hysteresis=1
        )
        for culprit, scale in (1, 2), (None, 2), (0, 1):
            before = weights(ddp)
            backward(ddp, planted(ddp, "third", culprit, math.inf))
            ddp.finish_grad_sync()
            stepped, *_ = optimizer.step()
            assert stepped == (culprit is None) != torch.equal(weights(ddp), before)
            assert optimizer.get_loss_scale() == scale

    @pytest.mark.parametrize("switch", ["stock", "disable"])
    def test_switching_us_off_after_backward_loses_no_verdict(self, switch):
        initialize_model_parallel()
        ddp = wrap(Known(), overlap_grad_reduce=True)
        backward(ddp, gradients_for(ddp))
        ddp.finish_grad_sync()
        backward(ddp, planted(ddp, "third", 1))
        if switch == "disable":
            mega_adapt.configure(disable="grad_buckets")
        with mega_adapt.stock() if switch == "stock" else contextlib.nullcontext(), stopped_by(1):
            ddp.finish_grad_sync()

    def test_a_backward_in_stock_is_not_reduced_again(self):
        initialize_model_parallel()
        ddp = wrap(Known(), overlap_grad_reduce=True, **SHARDED)
        for _ in range(3):
            with mega_adapt.stock():
                backward(ddp, gradients_for(ddp))
            ddp.finish_grad_sync()
            assert_mean(ddp, lambda rank: [gradients_for(ddp, rank=rank)])

    def test_a_script_that_never_finishes_is_stopped_by_its_start(self):
        initialize_model_parallel()
        ddp = wrap(Known())
        backward(ddp, gradients_for(ddp))
        ddp.start_grad_sync()
        assert_mean(ddp, lambda rank: [gradients_for(ddp, rank=rank)])
        backward(ddp, planted(ddp, "third", 0))
        told = pytest.raises(RuntimeError, match="reduced gradients have a NaN")
        with told if dist.get_rank() else stopped_by(0):
            ddp.start_grad_sync()

    def test_a_bare_group_that_is_never_finished_is_told_at_its_next_start(self):
        group = bare_group(torch.full([8], math.nan, device=DEVICE), check_for_nan_in_grad=True)
        group.start_grad_sync()
        group.reset()
        with stopped_by(dist.get_rank()):
            group.start_grad_sync()
        assert "checked late" in status_of("_ParamAndGradBucketGroup.start_grad_sync").reason


@pytest.mark.skipif(not ON_GPU, reason="needs a GPU")
class TestCudaGraphs(DistributedTest):
    world_size = (1, 2)

    @pytest.mark.parametrize("check", [False, True])
    def test_a_captured_step_replays_the_mean_and_the_verdict(self, check):
        initialize_model_parallel()
        machine = fresh_machine()
        if check and not hasattr(machine, "capture_deferred_validations"):
            pytest.skip("this release cannot capture its check")
        stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
        with torch.cuda.stream(stream):
            ddp = wrap(Known(), overlap_grad_reduce=True, check_for_nan_in_grad=check)
            inputs = gradients_for(ddp)
            for _ in range(2):
                backward(ddp, inputs)
                ddp.finish_grad_sync()
        deferring = machine.capture_deferred_validations("") if check else contextlib.nullcontext()
        with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"), deferring:
            backward(ddp, inputs)
            ddp.finish_grad_sync()

        def replay(gradients):
            torch._foreach_copy_(list(inputs.values()), list(gradients.values()))
            graph.replay()
            if check:
                machine.run_deferred_validations("")

        replay(gradients_for(ddp, "new"))
        assert_mean(ddp, lambda rank: [gradients_for(ddp, "new", rank=rank)])
        if check:
            with stopped_by(0):
                replay(planted(ddp, "third", 0))
