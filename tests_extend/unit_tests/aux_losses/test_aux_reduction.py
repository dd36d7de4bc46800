"""Values recorded by hand on many ranks, against sums in float64."""

import inspect
import random
from types import SimpleNamespace
from unittest import mock

import mega_adapt
import pytest
import torch
import torch.distributed as dist
from mega_adapt._engine import owner
from mega_adapt.patches import AUX_LOSSES
from megatron.core import parallel_state
from megatron.core.transformer.moe import moe_utils
from megatron.core.transformer.moe.router import TopKRouter

from tests_extend.commons import initialize_model_parallel
from tests_extend.support.aux_losses import (
    BALANCE,
    HAS_CLASS,
    assert_ours_ran,
    collectives,
    report,
    save,
    tracker,
)
from tests_extend.unit_tests.common import DistributedTest

# The layer numbers of each stage under [[0,1],[1,1],[1,1],[3,0]]
LAYERS = [[6], [1, 7], [2, 8], [3, 4, 5]]
GATHER = "all_gather_single" if hasattr(dist, "all_gather_single") else "all_gather_into_tensor"


def one_for_every_layer_has_a_mean_of_one():
    for layer in range(1, 9):
        save(BALANCE, 1, layer, 8)
    assert moe_utils.get_mean(tracker()[BALANCE]["values"]) == 1
    moe_utils.clear_aux_losses_tracker()
    assert tracker()[BALANCE]["values"].tolist() == [0] * 8
    del parallel_state._MOE_LAYER_WISE_LOGGING_TRACKER[BALANCE]
    assert not moe_utils.get_moe_layer_wise_logging_tracker()


def each_layer_and_rank_adds_its_own_value(stage, tp):
    for layer in LAYERS[stage]:
        save(BALANCE, 10.0 * layer + tp.rank(), layer, 8, reduce_group=tp)
    expected = [20 * layer + 1 for layer in range(1, 9)]
    moe_utils.reduce_aux_losses_tracker_across_ranks()
    assert tracker()[BALANCE]["values"].tolist() == expected
    assert moe_utils.get_mean(tracker()[BALANCE]["values"]) == sum(expected) / 8
    tracker().clear()


def stock_halves_the_loss_on_a_stage_without_routers(stage, tp):
    def logged():
        tracker().clear()
        for layer in LAYERS[stage] if stage != 3 else ():
            save(BALANCE, 0.5, layer, 8, reduce_group=tp)
        moe = [1, 1, 0, 0, 0, 1, 1, 1]
        log = report(force_initialize=True, track_names=[BALANCE], num_layers=8, moe_layer_freq=moe)
        return log[BALANCE]

    with mega_adapt.stock():
        assert logged() == pytest.approx(0.5 if stage == 3 else 1)
    assert logged() == pytest.approx(1)
    tracker().clear()


def a_short_entry_grows_in_place(stage, tp):
    layers = 9 if stage == 3 else 8  # as if only the last stage knew of an MTP layer
    for _ in range(2):
        save("loss", 1.0 + stage, layers if stage == 3 else stage + 1, layers, avg_group=tp)
        values = tracker()["loss"]["values"]
        address = values.data_ptr()
        assert report(num_layers=8, mtp_num_layers=1).layers("loss") == [1, 2, 3] + [0] * 5 + [4]
        assert tracker()["loss"]["values"] is values
        assert values.data_ptr() == address
    tracker().clear()


def names_too_long_for_one_packet_take_a_second(stage):
    names = [random.Random(index).randbytes(1500).hex() for index in range(4)]
    on_host = torch.tensor(8.0 * stage)  # which NCCL cannot send as it is
    moe_utils.save_to_aux_losses_tracker(names[stage], on_host, 1, 8)
    with collectives() as counts:
        log = report(num_layers=8)
    assert [log[name] for name in names] == [0, 1, 2, 3]
    assert counts[GATHER] == 2
    tracker().clear()


def groups_of_this_rank():
    return {
        "tp": parallel_state.get_tensor_model_parallel_group(),
        "dp": parallel_state.get_data_parallel_group(),
        "stage": parallel_state.get_tensor_and_data_parallel_group(with_context_parallel=True),
        None: None,
    }


def one_collective_per_group_and_one_for_the_names():
    group = groups_of_this_rank()
    pp = parallel_state.get_pipeline_model_parallel_group()
    for names in 1, 30, 30:  # first seen, then more, then nothing new
        for index in range(names):
            save(f"local_{index}", 1.0, 1, 4, reduce_group=group["tp"])
            save(
                f"global_{index}", 1.0, 1, 4, reduce_group=group["stage"], reduce_group_has_dp=True
            )
            save(f"mean_{index}", 1.0, 1, 4, avg_group=group["stage"])
        with collectives() as counts:
            log = report(num_layers=4)
        assert counts == {GATHER: 1, pp: 1, group["tp"]: 1, group["dp"]: 1, group["stage"]: 1}
        assert (log["local_0"], log["global_0"], log["mean_0"]) == (1, 2, 0.5)
    tracker().clear()


def random_steps_match_float64(seed):
    """Every rank draws all ranks' values, in a tensor indexed [pp, dp, tp, layer]."""
    draw, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    axes = {"tp": (2,), "dp": (1,), "stage": (1, 2)}
    group, me = groups_of_this_rank(), divmod(dist.get_rank(), 4)
    me = me[0], *divmod(me[1], 2)
    ways = {name: (*draw.choices(list(group), k=2), draw.random() < 0.3) for name in "abcde"}
    for _ in range(4):
        expected = {}
        for name in draw.sample(list(ways), draw.randint(0, 5)):
            summed, averaged, has_dp = ways[name]
            # Whole stages keep silent. So do single ranks, unless the loss has two groups.
            shape = (2, 1, 1) if summed and averaged else draw.choice([(2, 1, 1), (2, 2, 2)])
            records = (torch.rand(shape, generator=generator) < 0.6).expand(2, 2, 2)
            values = torch.rand(2, 2, 2, 4, generator=generator)
            if records[me]:
                options = {"reduce_group": group[summed], "avg_group": group[averaged]}
                for layer in range(4):
                    value = values[me][layer].item()
                    save(name, value, layer + 1, 4, **options, reduce_group_has_dp=has_dp)
            total = values.double() * records[..., None]
            if summed:
                total = total.sum(axes[summed], keepdim=True).expand_as(total)
            if averaged:
                total = total.mean(axes[averaged], keepdim=True).expand_as(total)
            if not has_dp:
                total = total.mean(1, keepdim=True).expand_as(total)
            if records.any():
                expected[name] = (total.sum(0)[me[1:]] * 0.5).tolist()
        with collectives() as counts:
            log = report(0.5, num_layers=4)
        assert set(counts.values()) == {1}
        for name in ways:
            layers = expected.get(name, [0] * 4 if name in log else [])
            assert log.layers(name) == pytest.approx(layers, rel=1e-6), (seed, name, ways[name])
            assert log.get(name, 0) == pytest.approx(sum(layers) / 4, rel=1e-6)
    tracker().clear()


def ranks_that_cannot_be_reconciled_all_raise():
    group = groups_of_this_rank()
    if dist.get_rank() == 5:
        save("loss", 1.0, 1, 4, reduce_group=group["tp"], avg_group=group["dp"])
    with pytest.raises(ValueError, match="stage 1 disagree on how to reduce 'loss'"):
        report(num_layers=4)
    tracker().clear()
    tracker()["table"] = {"values": torch.zeros(4, 2 + dist.get_rank() // 4)}
    with pytest.raises(ValueError, match="Only their number of layers may differ"):
        report(num_layers=4)
    tracker().clear()


def a_model_on_part_of_the_job_reports_without_the_rest():
    """Tensor-parallel rank 0 alone: two stages of two replicas."""
    if parallel_state.get_tensor_model_parallel_rank():
        return
    pp, dp = parallel_state.get_pipeline_model_parallel_group(), groups_of_this_rank()["dp"]
    if pp.rank() == 0 or dp.rank() == 0:
        save(f"stage_{pp.rank()}", 1.0 + dp.rank(), 1, 1)
    log = report(num_layers=1, pg_collection=SimpleNamespace(pp=pp, dp=dp))
    assert (log["stage_0"], log["stage_1"]) == (1.5, 0.5)


class TestEightRanks(DistributedTest):
    world_size = 8

    def test_tp2_by_four_uneven_stages(self):
        initialize_model_parallel(2, 4, virtual_pipeline_model_parallel_size=2)
        stage = parallel_state.get_pipeline_model_parallel_rank()
        tp = parallel_state.get_tensor_model_parallel_group()
        one_for_every_layer_has_a_mean_of_one()
        each_layer_and_rank_adds_its_own_value(stage, tp)
        stock_halves_the_loss_on_a_stage_without_routers(stage, tp)
        a_short_entry_grows_in_place(stage, tp)
        names_too_long_for_one_packet_take_a_second(stage)
        assert_ours_ran()

    def test_tp2_by_dp2_by_two_stages(self):
        initialize_model_parallel(2, 2)
        one_collective_per_group_and_one_for_the_names()
        for seed in range(12):
            random_steps_match_float64(seed)
        ranks_that_cannot_be_reconciled_all_raise()
        a_model_on_part_of_the_job_reports_without_the_rest()
        assert_ours_ran()


class TestTwoRanks(DistributedTest):
    timeout = 120

    def test_a_function_replaced_on_one_rank_leaves_no_rank_waiting(self):
        initialize_model_parallel()
        targets = [(TopKRouter, "routing"), (moe_utils, "track_moe_metrics")]
        if HAS_CLASS:
            holder = type(moe_utils.get_moe_metrics_tracker())
            targets += [(holder, "record"), (holder, "report"), (holder, "_sync_metrics")]
        else:
            targets += [(moe_utils, "reduce_aux_losses_tracker_across_ranks")]
        for holder, name in targets:
            calls, stock = [], inspect.unwrap(getattr(holder, name))

            def theirs(*args, calls=calls, stock=stock, **kwargs):
                calls.append(None)
                return stock(*args, **kwargs)

            with mock.patch.object(
                holder, name, theirs if dist.get_rank() else getattr(holder, name)
            ):
                owner.review(AUX_LOSSES)
                assert bool(AUX_LOSSES.aside) == bool(dist.get_rank())
                save("loss", 1.0 + dist.get_rank(), 1, 1, avg_group=dist.group.WORLD)
                assert report(num_layers=1)["loss"] == 1.5, name
            assert bool(calls) == (dist.get_rank() == 1 and name != "routing")
