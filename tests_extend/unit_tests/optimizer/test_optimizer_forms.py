"""The precision-aware and the offloaded optimizer, against AdamW in float64."""

import sys
import types
from unittest import mock

import mega_adapt
import pytest
import torch
import torch.distributed as dist
from mega_adapt.ops.optimizer import host, on_host
from mega_adapt.patches._megatron.overrides import overriding
from mega_adapt.patches.optimizer import offloaded

from tests_extend.commons import initialize_model_parallel, status_of
from tests_extend.harness.machine import HAS_TE, ON_GPU
from tests_extend.harness.processes import write_files
from tests_extend.support.optimizers import FORMATS, FORMS, OFFLOADED, PRECISION_AWARE, Run
from tests_extend.support.release import RELEASE
from tests_extend.unit_tests.common import DistributedTest
from tests_extend.unit_tests.optimizer.test_optimizer_step import (
    MOE,
    NARROW,
    OVERLAP,
    assert_same_bits,
    reasons,
    updates_by,
)

SMALL = {"num_layers": 1}
SHARDINGS = [sharding for distributed, sharding in FORMATS.values() if distributed]
# Before that, Megatron cannot offload an fp32 weight, and mixes its state up with the others'.
TAKES_FP32 = RELEASE >= (0, 21)
can_load = pytest.mark.skipif(sys.version_info >= (3, 13), reason="stock loads no checkpoint")


def trained(steps, *args, **options):
    with updates_by("ours"):
        run = Run(*args, **options).train(steps)
    assert "stock" not in reasons()
    return run


def with_an_fp32_norm(gpt):
    if TAKES_FP32:
        gpt.decoder.final_layernorm.float()


class TestOneRank(DistributedTest):
    world_size = 1

    @pytest.mark.parametrize("form", FORMS)
    @pytest.mark.slow_but("remainders", "bf16-moments")
    def test_200_steps_are_as_near_to_float64_as_stocks_and_have_the_same_bits_twice(self, form):
        initialize_model_parallel()
        first, second = (trained(200, model=SMALL, **FORMS[form]) for _ in range(2))
        assert_same_bits(first.state(), second.state())
        stock = Run(model=SMALL, **FORMS[form])
        with mega_adapt.stock(), updates_by("stock"):
            stock.train(200)
        print(f"errors of {form}: ours {first.error():.4g}, stock's {stock.error():.4g}")
        assert first.error() <= 1.05 * stock.error()  # the same arithmetic differs so by chance

    @pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
    @pytest.mark.parametrize("form", ["remainders", "bf16-moments", "half-offloaded"])
    @pytest.mark.slow_when_interpreted
    def test_ours_and_stocks_steps_take_turns_and_verify_agrees(self, form, dtype, kernels):
        if dtype == torch.float32 and "offloaded" in form and not TAKES_FP32:
            pytest.skip("this release cannot offload fp32 weights")
        initialize_model_parallel()
        mega_adapt.configure(verify=2)
        edit = with_an_fp32_norm if dtype == torch.bfloat16 else None
        run = trained(2, dtype, model=SMALL | {"edit": edit}, **FORMS[form])
        assert "updates within" in status_of("ChainedOptimizer.step").verified
        with mega_adapt.stock(), updates_by("stock"):
            run.train(1)
        with updates_by("ours"):
            run.train(2)

    @pytest.mark.parametrize("form", ["bf16-moments", "offloaded"])
    def test_gradients_in_bf16(self, form):
        initialize_model_parallel()
        run = trained(
            3, model=SMALL, buckets=NARROW, main_grads_dtype=torch.bfloat16, **FORMS[form]
        )
        run.backward()
        with mega_adapt.stock():
            assert float(run.optimizer.step()[1]) == pytest.approx(run.reference.step(), rel=1e-5)

    @pytest.mark.parametrize("share", [0.0, 0.4, 1.0])
    def test_the_cores_and_the_link_take_any_share_and_leave_the_threads(self, share):
        initialize_model_parallel()
        threads, seen, real = torch.get_num_threads(), [], on_host.fused_adamw

        def counted(masters, *arguments):
            seen.append((sum(map(len, masters)), torch.get_num_threads()))
            real(masters, *arguments)

        with (
            mock.patch.object(offloaded, "streamed_share", return_value=share),
            mock.patch.object(host, "cores", return_value=3),
            mock.patch.multiple(on_host, BATCH=500, fused_adamw=counted),
        ):
            run = trained(4, **FORMS["offloaded"])
        on_cores = sum(size for size, _ in seen) / 4 / sum(each.numel() for each in run.slices)
        assert on_cores == pytest.approx(1 - share, abs=0.05)
        assert all(size <= 500 and count == 3 for size, count in seen)
        assert torch.get_num_threads() == threads
        assert not run.members[0].optimizer.cpu_copy_map_grad  # stock's copy of all gradients

    @pytest.mark.parametrize("form", ["remainders", "fp32-masters", "half-offloaded"])
    @pytest.mark.parametrize("steps", [0, 1])
    def test_weights_that_are_loaded_later_are_what_the_next_step_starts_from(self, form, steps):
        initialize_model_parallel()
        run = Run(model=SMALL | {"edit": with_an_fp32_norm}, **FORMS[form]).train(steps)
        for weight in run.slices:
            weight.data.fill_(0.5)
        if steps:  # before the first step, even without this
            run.optimizer.reload_model_params()
        run.backward()
        run.optimizer.step()
        assert all((weight - 0.5).abs().max() < 0.04 for weight in run.slices)

    @pytest.mark.parametrize("form", ["bf16-moments", "half-offloaded"])
    def test_verl_may_move_the_state_between_steps(self, form):
        utilities = pytest.importorskip("verl.utils.megatron_utils")
        initialize_model_parallel()
        run = trained(1, model=SMALL, **FORMS[form])
        for _ in range(2):
            utilities.offload_megatron_optimizer(run.optimizer)
            utilities.load_megatron_optimizer(run.optimizer)
            run.train(1)
        assert "stock" not in reasons()
        assert_same_bits(run.state(), trained(3, model=SMALL, **FORMS[form]).state())

    @pytest.mark.parametrize("where", ["the hybrid", "one of its Adams"])
    def test_a_hook_on_the_offloaded_optimizer_runs(self, where):
        initialize_model_parallel()
        run, calls = trained(1, model=SMALL, **OFFLOADED), []
        adam = run.members[0].optimizer
        adam = adam if where == "the hybrid" else adam.cpu_optimizers[0]
        adam.register_step_pre_hook(lambda *_: calls.append(1))
        with updates_by("stock"):
            run.train(1)
        assert calls == [1]
        assert "has hooks" in reasons()

    def test_too_little_host_memory_is_an_error_with_the_sizes_before_any_update(self):
        initialize_model_parallel()
        run = Run(**OFFLOADED)
        run.backward()
        with mock.patch.object(host, "free_bytes", return_value=1000):
            with pytest.raises(MemoryError, match=r"needs .* GiB more .* moments, .* GiB left"):
                run.optimizer.step()
            with pytest.raises(MemoryError, match=r"masters.*--optimizer-offload-fraction"):
                Run(**OFFLOADED)
        run.assert_follows()
        run.train(1)

    @pytest.mark.parametrize(
        ("field", "dtype", "flag"),
        [
            ("exp_avg_dtype", torch.float16, "--exp-avg-dtype fp16"),
            ("exp_avg_sq_dtype", torch.uint8, "--exp-avg-sq-dtype fp8"),
            ("main_params_dtype", torch.float16, "--main-params-dtype fp16"),
        ],
    )
    def test_another_type_is_transformer_engines_or_refused_by_name(self, field, dtype, flag):
        initialize_model_parallel()
        if not HAS_TE:
            with pytest.raises(ValueError, match=f"not installed.*{flag}"):
                Run(**PRECISION_AWARE | {field: dtype})
            return
        run = Run(**PRECISION_AWARE | {field: dtype})
        run.backward()
        with updates_by("stock"):
            assert run.optimizer.step()[0]
        assert f"dtype is {dtype}" in reasons()

    @can_load
    @pytest.mark.parametrize("sharding", ["dp_reshardable", "fully_reshardable"])
    @pytest.mark.parametrize("other", ["offloaded", "fp32-masters", None])
    @pytest.mark.slow_but("offloaded-dp_reshardable")
    def test_remainders_and_whole_masters_resume_from_each_other(self, other, sharding, tmp_path):
        initialize_model_parallel()
        forms = FORMS["remainders"], FORMS.get(other, {})
        for index, (saver, loader) in enumerate([forms, forms[::-1]]):
            trained(2, **saver).save(tmp_path / str(index), sharding)
            Run(**loader).load(tmp_path / str(index), sharding).train(2)

    @can_load
    @pytest.mark.parametrize(
        ("saver", "loader"),
        [("remainders", "remainders"), ("remainders", "offloaded"), ("fp32-masters", "remainders")],
    )
    def test_state_in_another_layer_specs_order_is_refused(self, saver, loader, tmp_path):
        initialize_model_parallel()
        trained(2, model={"te_spec": True}, **FORMS[saver]).save(tmp_path, "dp_reshardable")
        run = Run(**FORMS[loader])
        with pytest.raises(RuntimeError, match=r"[Kk]eep --transformer-impl"):
            run.load(tmp_path, "dp_reshardable").train(1)

    @can_load
    @pytest.mark.skipif(HAS_TE, reason="test_optimizer_stacks.py has the real one")
    def test_a_checkpoint_that_names_transformer_engines_adam_loads_without_it(self, tmp_path):
        initialize_model_parallel()
        home = "transformer_engine.pytorch.optimizers.fused_adam"
        theirs = types.SimpleNamespace(FusedAdam=type("FusedAdam", (), {"__module__": home}))
        run = trained(2, **OFFLOADED)
        for group in run.optimizer.param_groups:
            group["its_class"] = theirs.FusedAdam
        with overriding(sys.modules, **{home: theirs, "transformer_engine": theirs}):
            run.save(tmp_path, "dp_reshardable")
        Run(**OFFLOADED).load(tmp_path, "dp_reshardable").train(1)
        assert "transformer_engine" not in sys.modules

    @pytest.mark.skipif(not ON_GPU, reason="it reads the GPU's peak")
    def test_offloaded_it_takes_no_more_of_the_gpu_than_stock_but_for_a_batch(self):
        initialize_model_parallel()
        run, peaks = trained(1, **OFFLOADED), []
        for step in run.optimizer.step, mega_adapt.stock()(run.optimizer.step):
            run.backward()
            torch.cuda.reset_peak_memory_stats()
            step()
            peaks.append(torch.cuda.max_memory_allocated())
        assert peaks[0] <= peaks[1] + 8 * max(each.numel() for each in run.slices) + 2**14


class TestTwoRanks(DistributedTest):
    @can_load
    @pytest.mark.parametrize("sharding", SHARDINGS)
    @pytest.mark.parametrize("form", FORMS)
    @pytest.mark.slow_but("bf16-moments-dp_reshardable", "half-offloaded-dp_reshardable")
    def test_a_resumed_run_has_the_bits_of_an_unbroken_one(self, form, sharding, tmp_path):
        initialize_model_parallel()
        options = {"model": {"edit": with_an_fp32_norm}, "buckets": OVERLAP, **FORMS[form]}
        (unbroken := trained(2, **options)).save(tmp_path, sharding)
        resumed = Run(**options).load(tmp_path, sharding)
        assert_same_bits(resumed.train(3).state(), unbroken.train(3).state())
        assert "stock" not in reasons()

    @pytest.mark.parametrize("form", ["remainders", "offloaded"])
    @pytest.mark.slow_but("offloaded")
    def test_experts_and_a_rank_that_leaves_its_update_to_stock(self, form):
        initialize_model_parallel(expert_model_parallel_size=2)
        run = trained(1, model=MOE, **FORMS[form])
        if dist.get_rank() == 0:
            run.members[0].optimizer.register_step_pre_hook(lambda *_: None)
        run.train(2)


def test_the_cores_are_shared_out_whatever_torchrun_has_set(monkeypatch, tmp_path):
    monkeypatch.setattr(host, "_CGROUP", tmp_path)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "8")
    for mine, wanted in (96, 12), (6, 6):  # the second was bound by its launcher
        monkeypatch.setattr("os.sched_getaffinity", lambda pid, n=mine: range(96 if pid else n))
        assert host.cores() == wanted
    shares = [offloaded.streamed_share(cores, 1) for cores in (1, 4, 16)]
    assert 1 > shares[0] > shares[1] > shares[2] >= 0
    assert 2**20 < host.free_bytes() < 2**50
    limits = {"cpu.max": "3200000 100000", "memory.max": "900", "memory.stat": "anon 50\nshmem 7"}
    write_files(tmp_path, limits)
    assert (host.cores(), host.free_bytes()) == (4, 843)
