"""Recording, the mapping in parallel_state, and the mean's divisor, on one rank."""

import inspect
import sys
import weakref
from types import SimpleNamespace

import mega_adapt
import pytest
import torch
from mega_adapt.patches import AUX_LOSSES
from mega_adapt.patches.aux_losses import exchange, graphs, recording, reducing, routers, slots
from megatron.core import parallel_state
from megatron.core.transformer.moe import moe_utils, router

from tests_extend.commons import initialize_model_parallel, status_of
from tests_extend.harness.machine import DEVICE, ON_GPU
from tests_extend.support.aux_losses import (
    BALANCE,
    HAS_CLASS,
    RECORDER,
    REPORTER,
    TAKES_COUNT,
    assert_ours_ran,
    collectives,
    report,
    save,
    tracker,
)
from tests_extend.unit_tests.common import DistributedTest


@pytest.fixture(autouse=True)
def _empty_tracker():
    yield
    tracker().clear()


def set_global_args(patch, **args):
    """0.16's wheel has no megatron.training, and the others' is slow to import."""
    module = SimpleNamespace(_GLOBAL_ARGS=SimpleNamespace(**args))
    patch.setitem(sys.modules, "megatron.training.global_vars", module)


def values(name="loss"):
    return moe_utils.get_moe_layer_wise_logging_tracker()[name]["values"]


def test_a_graphs_warm_up_leaves_the_entries_as_they_were():
    """On a GPU, test_stacks.py runs Megatron's own capture."""
    one = torch.ones((), device=DEVICE)
    save("loss", 2 * one, 1, 2)
    recorded = values()
    graphs.without_warm_up(lambda: [save("loss", one, layer, 2) for layer in (1, 2)], None)()
    assert values() is recorded
    assert recorded.tolist() == [2, 0]
    assert status_of("_CudaGraphRunner.create_fwd_graph").state == "active"


def test_each_record_shows_at_once_at_the_same_address_and_equals_stocks():
    generator = torch.Generator().manual_seed(0)
    addresses = set()
    for dtype in (torch.float32, torch.bfloat16, torch.float64, torch.int64) * 8:
        value = (torch.rand((), generator=generator) * 9).to(DEVICE, dtype)
        value.requires_grad_(value.is_floating_point())
        layer = int(torch.randint(0, 5, (), generator=generator))  # 0 is the last slot
        save("loss", value, layer, 4)
        with mega_adapt.stock():
            save("stock", value, layer, 4)
        assert torch.equal(values(), values("stock"))
        addresses.add(values().data_ptr())
    assert len(addresses) == 1
    assert not values().requires_grad
    assert "stock" not in slots.ADDERS
    assert torch.is_grad_enabled()
    save("unnumbered", 1.0, None, 4)
    assert "unnumbered" not in tracker()


def test_recording_is_one_operation():
    value = torch.ones((), device=DEVICE, requires_grad=True)
    save("loss", value, 2, 4)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        moe_utils.save_to_aux_losses_tracker("loss", value, 2, 4)
    operators = [event.name for event in profile.events() if "aten::" in event.name]
    assert operators == ["aten::add_"]
    assert values().tolist() == [0, 2, 0, 0]
    assert status_of(RECORDER).ran


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_recording_keeps_no_activations_alive(dtype):
    activation = torch.ones((), device=DEVICE, dtype=dtype, requires_grad=True)
    watched = weakref.ref(activation)
    for _ in range(2):
        save("loss", activation.square(), 2, 4)
    del activation
    assert watched() is None


def test_recording_follows_an_entry_that_was_deleted_replaced_or_outgrown():
    save("loss", 1.0, 2, 2)
    del tracker()["loss"]
    save("loss", 2.0, 2, 2)
    assert values().tolist() == [0, 2]
    tracker()["loss"]["values"] = torch.ones(2, device=DEVICE)
    save("loss", 3.0, 2, 2)
    assert values().tolist() == [1, 4]
    save("loss", 5.0, 3, 3)
    save("loss", 1.0, 2, 3)
    assert values().tolist() == [1, 5, 5]


def test_a_graph_may_go_on_adding_to_an_entry_that_has_moved():
    save("loss", 1.0, 2, 2)
    captured = tracker()["loss"]["values"] = torch.zeros(2, device=DEVICE)  # with no room to grow
    save("loss", 3.0, 2, 2)
    save("loss", 5.0, 3, 3)
    captured[1] += 4  # as a replay does
    losses = {"loss": exchange.Loss((3,))}
    for _ in range(2):
        reducing.make_room(tracker(), losses)
        assert values().tolist() == [0, 7, 5]


def test_an_entry_is_neither_made_nor_lengthened_in_a_capture(monkeypatch):
    save("loss", 1.0, 1, 2)
    monkeypatch.setattr(slots, "_is_captured", lambda tensor: True)
    save("loss", 2.0, 2, 2)
    for name, layers in ("new", 2), ("loss", 3):
        with pytest.raises(RuntimeError, match="Run one step before the capture"):
            save(name, 1.0, layers, layers)
    assert list(tracker()) == ["loss"]
    assert values().tolist() == [1, 2]


def test_recording_compiles_whole():
    @torch.compile(fullgraph=True, backend="aot_eager")
    def forward(x):
        if HAS_CLASS:
            moe_utils.get_moe_metrics_tracker().record("loss", x.sum(), 2, 2)
        else:
            moe_utils.save_to_aux_losses_tracker("loss", x.sum(), 2, 2)
        return x + 1

    save("loss", 1.0, 1, 2)
    for size in 1.0, 10.0:
        forward(torch.full((2,), size, device=DEVICE))
    assert values().tolist() == [1, 22]
    assert list(slots.ADDERS["loss"][1]) == [1], "the compiled call made a view"


def test_bad_input_is_named():
    with pytest.raises(IndexError, match="layer 5: the tracker has 4 layers"):
        save("loss", 1.0, 5, 4)
    with pytest.raises(TypeError, match="'other' must be a tensor, not a float"):
        moe_utils.save_to_aux_losses_tracker("other", 1.0, 1, 4)
    with pytest.raises(TypeError, match="a value per layer"):
        moe_utils.get_mean(tracker()["loss"])
    with pytest.raises(ValueError, match="names layer 4"):
        moe_utils.get_mean(torch.ones(4), noop_layers="4")
    with pytest.raises(ValueError, match="a layer that is not a no-op"):
        moe_utils.get_mean(torch.ones(2), noop_layers={0, 1})


def test_signatures_are_stocks_and_no_patch_is_displaced():
    for function in moe_utils.save_to_aux_losses_tracker, moe_utils.track_moe_metrics:
        assert inspect.signature(function) == inspect.signature(inspect.unwrap(function))
    states = {row.state for row in mega_adapt.status() if row.feature == "aux_losses"}
    assert states == ({"active"} if HAS_CLASS else {"active", "absent"})


def test_a_release_that_changes_the_tracker_is_refused_or_left_to_stock(monkeypatch):
    def renamed(self, name, value, layer, num_layers): ...

    def widened(
        self, name, value, layer_number, num_layers, reduce_group=None, avg_group=None,
        needs_dp_avg=True, weight=1,
    ):  # fmt: skip
        return "stock"

    record = AUX_LOSSES.record("MoEMetricsTracker.record")
    with pytest.raises(TypeError, match="no longer begins with the parameters"):
        recording.of_class(renamed, record)
    monkeypatch.setattr(record, "reasons", [])
    assert recording.of_class(widened, record)(None, "loss", 1, 1, 1, weight=2) == "stock"
    assert "stock used" in record.reasons[0]
    owner = type(moe_utils.get_moe_metrics_tracker()) if HAS_CLASS else moe_utils
    monkeypatch.delattr(owner, REPORTER.rpartition(".")[2])
    with pytest.raises(LookupError, match="the aux-loss tracker no longer has"):
        routers.watched(router.TopKRouter.routing, record)


def test_parallel_state_has_one_live_mapping():
    mapping = parallel_state._MOE_LAYER_WISE_LOGGING_TRACKER
    assert mapping is tracker()
    # As older Megatron made an entry.
    mapping["old"] = {}
    mapping["old"]["values"] = torch.zeros(2, device=DEVICE)
    mapping["old"]["values"][0] += 3
    save("old", 4.0, 2, 2)
    save("new", 5.0, 1, 2)
    assert {name: entry["values"].tolist() for name, entry in mapping.items()} == {
        "old": [3, 4],
        "new": [5, 0],
    }
    assert mapping["old"]["values"] is values("old")
    for name in mapping:
        del mapping[name]
    assert not moe_utils.get_moe_layer_wise_logging_tracker()


@pytest.mark.skipif(not HAS_CLASS, reason="this release's tracker is a dict")
def test_a_replaced_tracker_is_followed_and_its_overrides_run():
    from megatron.core.transformer.moe import moe_logging

    class Doubling(moe_logging.MoEMetricsTracker):
        def record(self, name, value, *args, **kwargs):
            super().record(name, 2 * value, *args, **kwargs)

    save("loss", 1.0, 1, 1)
    moe_logging.set_moe_metrics_tracker(Doubling())
    try:
        save("loss", 3.0, 1, 1)
        save("loss", 1.0, 1, 1)
        assert tracker()["loss"]["values"].tolist() == [8]
    finally:
        moe_logging.destroy_moe_metrics_tracker()


def test_the_mean_leaves_no_op_layers_out_of_its_divisor(monkeypatch):
    layers = torch.tensor([0, 2, 4, 0], device=DEVICE)
    assert moe_utils.get_mean(layers) == 1.5
    assert moe_utils.get_mean(torch.ones(41, device=DEVICE)) == 1
    for noop_layers in "0,3", {0, 3}, [3, 0, 3]:
        assert moe_utils.get_mean(layers, noop_layers=noop_layers) == 3
    set_global_args(monkeypatch, noop_layers={0})
    assert moe_utils.get_mean(layers) == 2
    assert moe_utils.get_mean(layers, noop_layers=()) == 1.5


@pytest.mark.skipif(not ON_GPU, reason="needs a GPU")
def test_recording_never_waits_for_the_gpu():
    value = torch.ones((), device=DEVICE, requires_grad=True)
    torch.cuda.set_sync_debug_mode("error")
    try:
        for layer in 1, 2, 1:  # a new entry, a new layer, and neither
            moe_utils.save_to_aux_losses_tracker("loss", value, layer, 2)
        mean = moe_utils.get_mean(values())
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert mean == 1.5


class TestReports(DistributedTest):
    world_size = 1

    def test_keys_and_values_are_stocks_with_no_collective(self):
        initialize_model_parallel(1, 1)

        def logged():
            tracker().clear()
            for layer in 1, 3, 4:
                save(BALANCE, 0.3 * layer, layer, 4)
                save("imbalance", 7.0 / layer, layer, 4)
            names = [BALANCE, "imbalance", "z_loss"]
            options = {"num_layers": 4, "moe_layer_freq": [1, 0, 1, 1], "track_names": names}
            return report(0.25, force_initialize=True, **options)

        with collectives() as counts:
            ours = logged()
        with mega_adapt.stock():
            assert ours == logged()
        assert len(ours) == 3 * 5
        assert not counts
        assert_ours_ran()

    def test_the_divisor_follows_the_global_args(self):
        initialize_model_parallel(1, 1)
        noop = {"num_layers": 6, "noop_layers": {0, 1}}
        hybrid = {"num_layers": 4, "mtp_num_layers": 2, "hybrid_layer_pattern": "ME|*E/*E/*E"}
        # The args, the report's arguments, and the number of routers.
        cases = [
            (noop, {"num_layers": 6}, 4),
            (noop, {"num_layers": 6, "moe_layer_freq": 2}, 2),
            (noop, {"num_layers": 4}, 4),  # the caller left them out already
            (hybrid, {"num_layers": 4, "mtp_num_layers": 2}, 4),  # every E, and then MTP again
            (hybrid, {"num_layers": 2, "mtp_num_layers": 2}, 4),
        ]
        if TAKES_COUNT:
            cases.append((noop, {"num_layers": 6, "num_moe_layers": 6}, 4))
            cases.append((noop, {"num_layers": 6, "num_moe_layers": 4}, 4))
        for args, options, count in cases:
            with pytest.MonkeyPatch.context() as patch:
                set_global_args(patch, **args)
                save(BALANCE, 12.0, 3, 6)
                assert report(**options)[BALANCE] == pytest.approx(12 / count), options
        if TAKES_COUNT:
            with pytest.MonkeyPatch.context() as patch:
                set_global_args(patch, **noop, moe_num_hash_layers=3)  # one of them is real
                save(BALANCE, 12.0, 4, 6)
                totals, counts = {}, {"num_layers": 6, "num_moe_layers": 6, "num_hash_layers": 3}
                moe_utils.get_moe_metrics_tracker().report(1, 1, total_loss_dict=totals, **counts)
                assert totals[BALANCE].item() == pytest.approx(12 / 3)


@pytest.mark.skipif(not ON_GPU, reason="needs a GPU")
class TestCudaGraphs(DistributedTest):
    world_size = 2

    def test_replays_keep_recording_across_reports(self):
        initialize_model_parallel(1, 2)
        stage = parallel_state.get_pipeline_model_parallel_rank()
        layers = 2 + stage  # so the first report lengthens the entry under stage 0's graph
        value = torch.zeros((), device=DEVICE)
        moe_utils.save_to_aux_losses_tracker("loss", value, 1, layers)
        torch.cuda.synchronize()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):
            moe_utils.save_to_aux_losses_tracker("loss", value, 1 + stage, layers)
        for step in 1, 2:
            value.fill_(step + 10 * stage)
            graph.replay()
            graph.replay()
            assert report(num_layers=3).layers("loss") == [2 * step, 2 * step + 20, 0]
        assert_ours_ran()
