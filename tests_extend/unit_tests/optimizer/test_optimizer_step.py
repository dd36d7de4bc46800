"""`optimizer.step()` on real Megatron, against AdamW in float64 and against stock."""

import contextlib
import gc
import weakref
from unittest import mock

import mega_adapt
import pytest
import torch
import torch.distributed as dist
from mega_adapt.ops.optimizer import passes
from megatron.core import parallel_state
from megatron.core.optimizer import optimizer as optimizer_module

from tests_extend.commons import initialize_model_parallel, status_of
from tests_extend.harness.machine import ON_GPU
from tests_extend.support.optimizers import Run
from tests_extend.unit_tests.common import DistributedTest

MOE = {"num_moe_experts": 4, "moe_layer_freq": [0, 1]}
NARROW = {"grad_reduce_in_fp32": False}
OVERLAP = {"overlap_grad_reduce": True, "overlap_param_gather": True, "bucket_size": 1000}


@contextlib.contextmanager
def updates_by(name):
    """Asserts that the block's updates are all `ours`, or all `stock`'s."""
    real = passes.Adam.launches
    with mock.patch.object(passes.Adam, "launches", autospec=True, side_effect=real) as ours:
        yield
    assert ours.called == (name == "ours"), status_of("ChainedOptimizer.step")


def assert_same_bits(found, wanted):
    torch.testing.assert_close(found, wanted, rtol=0, atol=0)


def reasons():
    return str(status_of("ChainedOptimizer.step"))


class TestOneRank(DistributedTest):
    world_size = 1

    def test_100_steps_follow_float64_and_stock_and_have_the_same_bits_twice(self):
        initialize_model_parallel()
        model = {"num_layers": 1}
        with updates_by("ours"):
            first, second = (Run(model=model).train(100) for _ in range(2))
        assert_same_bits(first.state(), second.state())
        assert "stock" not in reasons()
        with mega_adapt.stock(), updates_by("stock"):
            stock = Run(model=model).train(100)
        for ours, stocks in zip(first.state(), stock.state(), strict=True):
            if ours.dtype != torch.bfloat16:
                assert (ours - stocks).abs().max() <= 1e-5 * stocks.abs().max()

    @pytest.mark.slow_when_interpreted
    def test_ours_and_stocks_steps_can_take_turns_and_return_the_same(self, kernels):
        initialize_model_parallel()
        run = Run(torch.float32, model={"num_layers": 1}, log_num_zeros_in_grad=True)
        with updates_by("ours"):
            run.train(1)
        with mega_adapt.stock():
            run.train(1)
        run.train(1).backward()
        ours = run.optimizer.step()
        assert float(run.optimizer.get_grad_norm()) == pytest.approx(4)  # they were clipped
        run.backward()
        with mega_adapt.stock():
            stocks = run.optimizer.step()
        assert ours[2] > 0
        torch.testing.assert_close(ours, stocks)
        assert list(map(type, ours)) == list(map(type, stocks))

    def test_an_optimizer_outside_a_chain_answers_as_stock_does(self):
        initialize_model_parallel()
        for dtype, clip in (torch.float32, 0), (torch.bfloat16, 0), (torch.bfloat16, 4):
            run = Run(dtype, distributed=False, clip_grad=clip)
            run.backward()
            with updates_by("ours"):
                ours = run.members[0].step()
            run.reference.step()
            run.assert_follows()
            run = Run(dtype, distributed=False, clip_grad=clip)
            run.backward()
            with mega_adapt.stock():
                stocks = run.members[0].step()
            torch.testing.assert_close(ours, stocks)

    @pytest.mark.slow_when_interpreted
    def test_state_that_is_offloaded_and_brought_back_is_followed_and_not_kept(self, kernels):
        initialize_model_parallel()
        run = Run(torch.float16, model={"num_layers": 1}).train(1)
        states = run.members[0].optimizer.state
        old = weakref.ref(next(iter(states.values()))["exp_avg"])
        for parameter, state in states.items():
            parameter.data = parameter.data.clone()
            state.update({name: value.clone() for name, value in state.items()})
        gc.collect()
        assert old() is None
        with updates_by("ours"):
            run.train(1)

    def test_other_modes_go_to_stock_with_the_reason(self):
        initialize_model_parallel()
        run = Run(distributed=False, optimizer="sgd")
        run.backward()
        with updates_by("stock"):
            assert run.optimizer.step()[0]
        assert "the optimizer is sgd" in reasons()

        run = Run()
        for holder, name in (
            (optimizer_module, "clip_grad_by_total_norm_fp32"),
            (run.optimizer, "get_grad_norm"),
            (run.members[0], "_copy_main_params_to_model_params"),
        ):
            with mock.patch.object(holder, name, wraps=getattr(holder, name)) as theirs:
                run.train(1)
            assert theirs.called
            assert f"{name} was replaced" in reasons()

        if hasattr(optimizer_module, "SEPARATE_GRAD_NORM_GROUPS"):
            run = Run()
            run.optimizer.get_parameters()[0].grad_norm_group = "mtp"
            run.backward()
            with updates_by("stock"):
                run.optimizer.step()
            assert "the mtp parameters" in reasons()

    def test_a_model_without_main_grads_trains_on_stocks_update(self):
        initialize_model_parallel()
        run = Run(torch.float16, distributed=False).train(1)
        run.backward()
        for weight in run.slices:
            weight.grad = vars(weight).pop("main_grad").half()
        with updates_by("stock"):
            assert float(run.optimizer.step()[1]) == pytest.approx(run.reference.step())
        run.assert_follows()
        assert "no main_grad" in reasons()

    def test_verify_passes_a_right_step_unchanged_and_stops_each_wrong_one(self):
        initialize_model_parallel()
        plain = Run(torch.float16, buckets=NARROW).train(2)
        mega_adapt.configure(verify=2)
        assert_same_bits(Run(torch.float16, buckets=NARROW).train(2).state(), plain.state())
        assert all(what in reasons() for what in ("norms", "moments", "updates", "weights"))

        run = Run(adam_beta2=0.99999)
        run.backward()
        assert run.optimizer.step()[0]

        adam, squares = passes.Adam.run, passes.SumOfSquares.run

        def with_wrong(**values):
            return lambda self, columns, groups: adam(
                self, columns, [group._replace(**values) for group in groups]
            )

        def without_weights(self, columns, groups):
            before = columns[4].tensors[0].clone()
            adam(self, columns, groups)
            columns[4].tensors[0].copy_(before)

        faults = {
            "norms": (passes.SumOfSquares, lambda *given: 1.001 * squares(*given)),
            "moments": (passes.Adam, with_wrong(gradient_scale=0.5)),
            "updates": (passes.Adam, with_wrong(decay=0.0)),
            "weights": (passes.Adam, without_weights),
        }
        for what, (owner, fault) in faults.items():
            run = Run()
            run.backward()
            stopped = pytest.raises(mega_adapt.PatchError, match=f"the {what} of")
            with mock.patch.object(owner, "run", fault), stopped:
                run.optimizer.step()

    @pytest.mark.skipif(not ON_GPU, reason="needs a GPU")
    def test_a_step_waits_as_stock_does_and_launches_as_much_for_any_number_of_parameters(self):
        initialize_model_parallel()
        for dtype in torch.bfloat16, torch.float16:
            launches = []
            for layers in 2, 8:
                run = Run(dtype, model={"num_layers": layers, "num_moe_experts": 4}).train(2)
                run.backward()
                with torch.profiler.profile() as profile:
                    run.optimizer.step()
                names = [event.name for event in profile.events()]
                assert names.count("cudaStreamSynchronize") == (2 if dtype == torch.float16 else 1)
                launches.append(sum("LaunchKernel" in name for name in names))
            assert 2 <= launches[0] == launches[1] < 10


class TestTwoRanks(DistributedTest):
    def test_each_kind_of_optimizer_follows_float64(self):
        initialize_model_parallel()
        cases = [
            {"dtype": dtype, "distributed": distributed}
            for dtype in (torch.float32, torch.bfloat16, torch.float16)
            for distributed in (False, True)
        ]
        cases += [
            {"dtype": torch.float16, "buckets": NARROW, "loss_scale_window": 2},
            {"buckets": NARROW, "distributed": False, "clip_grad": 0},
            {"buckets": OVERLAP, "decoupled_weight_decay": False},
            {"model": {"frozen": ("embedding",)}},
        ]
        for case in cases:
            with updates_by("ours"):
                Run(**case).train(3)
        assert "stock" not in reasons()

    def test_tied_embeddings_count_once(self):
        initialize_model_parallel(1, 2)
        with updates_by("ours"):
            Run().train(2)
            Run(torch.float16, distributed=False).train(2)

    def test_a_rank_on_stocks_update_keeps_up_with_one_on_ours(self):
        initialize_model_parallel()
        run, calls = Run(torch.float16, buckets=NARROW), []
        if dist.get_rank():
            run.members[0].optimizer.register_step_post_hook(lambda *_: calls.append(1))
        with updates_by("stock" if dist.get_rank() else "ours"):
            run.train(3)
        assert len(calls) == 3 * dist.get_rank()
        assert ("hooks" in reasons()) == bool(dist.get_rank())

    @pytest.mark.parametrize("distributed", [False, True])
    def test_a_skipped_step_changes_nothing_but_the_loss_scale(self, distributed):
        initialize_model_parallel(2, expert_model_parallel_size=2, expert_tensor_parallel_size=1)
        run = Run(torch.float16, distributed, MOE).train(1)
        layer, scale = run.model.decoder.layers[1], 1024
        copy, expert = layer.input_layernorm.weight, next(layer.mlp.experts.parameters())
        for weight, value in (copy, torch.inf), (expert, torch.nan):
            before = run.state()
            run.backward()
            if dist.get_rank():
                weight.main_grad.view(-1)[-1] = value
            assert run.optimizer.step() == (False, None, None)
            assert_same_bits(run.state(), before)
            scale /= 2
            assert [member.get_loss_scale().item() for member in run.members] == [scale, scale]
            with updates_by("ours"):
                run.train(1)

        if hasattr(run.config, "grad_norm_skip_threshold"):
            run.config.grad_norm_skip_threshold, before = 10.0, run.state()
            run.backward()
            updated, norm, _ = run.optimizer.step()
            assert (updated, norm > 10) == (False, True)
            assert_same_bits(run.state(), before)
            run.config.grad_norm_skip_threshold = 100.0
            run.train(1)


class TestFourRanks(DistributedTest):
    world_size = 4

    def test_each_parameter_counts_once_in_the_norm_at_tp4_ep4(self):
        initialize_model_parallel(4, expert_model_parallel_size=4, expert_tensor_parallel_size=1)
        assert parallel_state.get_expert_tensor_parallel_world_size() == 1
        mega_adapt.configure(verify=1)
        for distributed in False, True:
            run = Run(distributed=distributed, model=MOE)
            # Transformer Engine's experts are not marked as split.
            for weight in run.members[1].get_parameters():
                weight.tensor_model_parallel = False
            with updates_by("ours"):
                run.train(2)
