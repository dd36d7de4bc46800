"""The step benchmark's arithmetic and its model. Nothing here is timed."""

import json
import math
import os
from concurrent.futures import Future
from unittest import mock

import mega_adapt
import pytest
import torch
from megatron.core.transformer import TransformerConfig
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.harness import kernel_kinds, turns
from benchmarks.harness.models import Model
from benchmarks.harness.processes import Processes
from benchmarks.harness.recipes import RECIPES
from benchmarks.harness.rows import read_row
from benchmarks.harness.trainer import Trainer
from benchmarks.harness.turns import Turn
from benchmarks.tables import steps
from benchmarks.tables.results import Results
from benchmarks.training import step, step_report
from tests_extend.commons import initialize_model_parallel
from tests_extend.harness.machine import HAS_TE, ROOT
from tests_extend.support.adapters import require_adapters
from tests_extend.unit_tests.common import DistributedTest

TINY = Model(2, 32, 48, 4, 2, 16, 128, 16, microbatch=32, microbatches=2)


def turn(*ms, loss=10.0, norm=1.0, ran=()):
    return Turn([(loss, norm)], list(ms), 2.0, 1.0, list(ran), [])


def matrices(linear):
    return [weight for weight in linear.parameters() if weight.dim() == 2]


class TestTrainer(DistributedTest):
    world_size = 1

    @pytest.mark.parametrize("experts", [None, 4])
    def test_its_flops_are_torchs_count_and_its_microbatch_changes_no_result(self, experts):
        initialize_model_parallel()
        model, row = TINY._replace(experts=experts, top_k=2 if experts else 1), read_row("pip")
        with mega_adapt.stock(), FlopCounterMode(display=False) as counter:
            whole = Trainer(model, row, 32).step()
        # Megatron's own attention also computes the half that the mask hides.
        hidden_half = 6 * model.tokens * model.layers * model.heads * 16 * model.sequence
        # torch does not see the router's GEMMs if they are Transformer Engine's.
        unseen = 6 * model.tokens * model.layers * model.hidden * (experts or 0) * HAS_TE
        assert counter.get_total_flops() == model.flops + hidden_half - unseen
        assert Trainer(model, row, 16).step() == pytest.approx(whole, rel=2e-3)
        for name in [name for name in os.environ if name.startswith("NVTE_")]:
            del os.environ[name]  # or Megatron refuses a second attention backend
        with_te_flags = Trainer(model, read_row("pip+us"), 32)
        assert with_te_flags.config.transformer_impl == "transformer_engine"
        assert with_te_flags.step() == pytest.approx(whole, rel=2e-3)

    @pytest.mark.parametrize("experts", [None, 4])
    def test_the_lora_recipe_trains_only_the_adapters_as_merged_weights_would(self, experts):
        initialize_model_parallel()
        require_adapters("bridge")
        model = TINY._replace(head_size=64, microbatches=1, experts=experts, top_k=experts or 1)
        row = read_row("pip+us")
        trainer = Trainer(model._replace(recipe="lora"), row, 32)
        (batch,), (packing,), gpt = trainer.batches, trainer.packings, trainer.ddp.module.module
        assert batch.shape == (1, 33)
        assert packing.cu_seqlens_q.tolist() == [0, 8, 16, 24, 32]
        adapters = {n: m for n, m in gpt.named_modules() if hasattr(m, "to_wrap")}
        assert len(adapters) == 4 * model.layers
        assert sum(weight.requires_grad for weight in gpt.parameters()) == 2 * len(adapters)

        merged = Trainer(model._replace(recipe="sft"), row, 32)
        assert merged.config.recompute_granularity == "full"
        weights = {
            name: matrices(merged.ddp.module.module.get_submodule(name)) for name in adapters
        }
        for name, each in adapters.items():
            for weight, frozen in zip(weights[name], matrices(each.to_wrap), strict=True):
                weight.data.copy_(
                    frozen + 2 * each.adapter.linear_out.weight @ each.adapter.linear_in.weight
                )
        for name, weight in gpt.named_parameters():  # the others were drawn by the same names
            assert "linear" in name or weight.equal(merged.ddp.module.module.get_parameter(name))
        assert trainer.step()[0] == pytest.approx(merged.step()[0], rel=2e-3)
        for name, each in adapters.items():
            down, up = each.adapter.linear_in.weight, each.adapter.linear_out.weight
            true = sum(weight.main_grad for weight in weights[name]) @ down.float().T
            assert torch.cosine_similarity(up.main_grad.ravel(), true.ravel(), 0) > 0.99

    @pytest.mark.skipif(HAS_TE, reason="Transformer Engine serves them")
    def test_every_recipe_trains(self):
        initialize_model_parallel()
        require_adapters("bridge")
        for name in RECIPES:
            if name == "lora-swift":  # which takes long to import
                continue
            model = TINY._replace(head_size=64, recipe=name)
            with turns._trainer(model, read_row("pip+us"), 32) as trainer:
                assert trainer.step()[0] == pytest.approx(math.log(TINY.vocabulary), 0.01)

    def test_an_offloaded_model_is_kept_between_turns_and_its_optimizer_is_timed(self):
        initialize_model_parallel()
        model, threads = TINY._replace(head_size=64, recipe="offload"), torch.get_num_threads()
        turns.build(model, read_row("pip+us"), 32)
        (kept,) = turns._kept.values()
        taken = [turns.take(model, read_row(f"pip+us{n}"), 32, 1e-9) for n in ("", "+one-thread")]
        assert list(turns._kept.values()) == [kept]
        assert taken[0].first_steps == taken[1].first_steps
        assert [len(each.optimizer_ms) for each in taken] == [1, 1]
        assert torch.get_num_threads() == 1
        torch.set_num_threads(threads)
        turns._kept.clear()

    @pytest.mark.skipif(
        not hasattr(TransformerConfig, "moe_router_force_biased"), reason="needs megatron-core 0.17"
    )
    def test_skewed_routing_has_a_busy_expert_and_even_routing_has_none(self):
        initialize_model_parallel()
        model, busiest = TINY._replace(layers=1, experts=16, top_k=2, microbatch=1024), {}
        for routing in "even", "skewed":
            trainer = Trainer(model._replace(routing=routing), read_row("pip+us"), 1024)
            (busiest[routing],) = trainer.busiest_experts()
        assert busiest["even"] < 1.4 < 2 < busiest["skewed"]


def test_rows_are_read_as_typed_and_refused_by_name():
    assert read_row(" TE + us + Head=512,") == read_row("te+us+head=512")
    assert read_row("te+us+head=512").head_memory_mib == 512
    assert read_row("te+no-check").rival == read_row("te").rival != read_row("te+losses").rival
    assert read_row(f"te+us@{ROOT}").rival != read_row("te+us").rival
    with pytest.raises(ValueError, match="a folder that holds"):
        read_row(f"te+us@{ROOT}/docs")
    for text in "", "us", "te+fast", "te+head=512", "te+us+head=1+head=2":
        with pytest.raises(ValueError, match="There is no row"):
            read_row(text)


def test_the_first_three_rows_play_every_round_and_swap_places():
    order = step.schedule(list("abcd"), rounds=4, other_rounds=2)
    assert "".join(row for _, row in order) == "abcdcbaabcdcba"
    assert [index for index, row in order if row == "d"] == [0, 2]


def test_a_rival_that_trains_otherwise_or_never_ran_stops_the_run():
    step.require_same_training("row", turn(loss=10.0005, norm=1.01), turn())
    for wrong in turn(loss=10.01), turn(norm=1.05), turn(loss=float("nan")):
        with pytest.raises(SystemExit, match="first row"):
            step.require_same_training("row", wrong, turn())
    with pytest.raises(SystemExit, match="our layers and losses did not run"):
        step.require_ran(TINY, read_row("te+us"), turn(ran=["grad_buckets", "optimizer"]))
    dense = turn(ran=["grad_buckets", "head", "layers", "optimizer"])
    step.require_ran(TINY, read_row("te+us"), dense)
    with pytest.raises(SystemExit, match="our moe did not run"):
        step.require_ran(TINY._replace(experts=4), read_row("te+us"), dense)


def test_speeds_are_paired_by_round_and_idle_time_is_what_no_kernel_covers():
    spans = [("nvjet_tst", 0, 30_000), ("nccl_reduce", 20_000, 20_000), ("odd", 70_000, 10_000)]
    profile = kernel_kinds.summary(spans)
    assert profile["kinds"] == {"GEMMs": 30, "collectives": 20, "other": 10}
    te, pip, ours = rows = [read_row(name) for name in ("te", "pip", "pip+us")]
    taken = {te: {0: turn(100), 1: turn(50)}, pip: {0: turn(400)}, ours: {0: turn(190, 200, 900)}}
    sizes, profiles = dict.fromkeys(rows, 32), dict.fromkeys(rows, profile)
    profiles[te] = profile | {"busy_ms": 62.5}
    found = step_report.figures(TINY, taken, sizes, profiles, 1e-4)
    assert (found["pip+us"]["speed"], found["pip+us"]["speed_over_stock"]) == (0.5, 2)
    assert (found["pip+us"]["idle_share"], found["pip+us"]["tokens_per_second"]) == (0.75, 320)
    assert found["pip+us"]["share_of_peak"] == pytest.approx(TINY.flops / 0.2 / 1e8, abs=1e-4)
    assert (found["pip+us"]["gpu_ms"], found["pip+us"]["gpu_share"]) == (50, 0.8)
    assert "2.000x" in step_report.table(found)
    assert "30.00  nvjet_tst" in step_report.table(found, kernels=1)


def test_all_models_are_timed_before_any_profile_and_a_full_gpu_halves_the_microbatch(tmp_path):
    calls = []

    def call(self, function, model, row, microbatch=None, seconds=None):
        calls.append((function.__name__, row.name, microbatch))
        future = Future()
        if row.name == "pip" and microbatch == 8192:
            future.set_exception(torch.OutOfMemoryError())
        elif function is turns.profile:
            future.set_result(kernel_kinds.summary([("gemm", 0, 50_000)]))
        else:
            future.set_result(turn(100, ran=row.features))
        return future

    text = "step --recipes plain --models 0.5B 1.2B --rows pip+us pip --rounds 1"
    flags = [*text.split(), "--out", str(tmp_path)]
    with (
        mock.patch.multiple(Processes, call=call, replace=mock.DEFAULT),
        mock.patch.multiple(torch.cuda, is_available=lambda: True, get_device_name=lambda: "GPU"),
        mock.patch("sys.argv", flags),
    ):
        step.main()
    assert [name for name, _, _ in calls] == ["rehearse"] * 2 + ["take"] * 6 + ["profile"] * 4
    rows = json.loads((tmp_path / "step-1.2B.json").read_text())["rows"]
    assert [row["microbatch"] for row in rows.values()] == [16384, 4096]
    assert (rows["pip"]["activation_mib"], rows["pip"]["activation_share"]) == (1, 1)


def test_a_row_that_never_returns_is_published_as_such(tmp_path):
    def call(self, function, model, row, microbatch=None, seconds=None):
        future = Future()
        if function is turns.profile:
            future.set_result(kernel_kinds.summary([("gemm", 0, 50_000)]))
        elif function is turns.take and row.name == "pip+us" and model.recipe == "offload":
            pass
        elif function is turns.rehearse or not (row.name == "te" and model.experts):
            future.set_result(turn(100, ran=row.features))
        return future

    flags = ["step", "--recipes", "Offload,", "small microbatch", "--rows", "te", "pip+us"]
    with (
        mock.patch.multiple(Processes, call=call, kill=mock.DEFAULT) as mocks,
        mock.patch.multiple(torch.cuda, is_available=lambda: True, get_device_name=lambda: "A GPU"),
        mock.patch.object(step, "is_installed", return_value=True),
        mock.patch("sys.argv", [*flags, "--timeout", "0.01", "--out", str(tmp_path)]),
    ):
        step.main()
    assert mocks["kill"].call_args_list == [
        mock.call(read_row(name)) for name in ("pip+us", "te", "te")
    ]
    assert list(steps.recipes(Results(tmp_path)))[1:] == [
        ["offload", "1.2B", "GPU", "100", "", "", "no result", "2, -, -"],
        ["offload", "MoE-16", "GPU", "no result", "", "", "", "-, -, -"],
        ["small microbatch", "MoE-16", "GPU", "no result", "", "", "", "-, -, -"],
    ]
