"""Real MoE models, against stock's per-layer values from a run without a pipeline."""

import mega_adapt
import pytest
import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.moe import moe_utils

from tests_extend.commons import initialize_model_parallel, status_of
from tests_extend.harness.launcher import run_on_ranks
from tests_extend.harness.machine import DEVICE
from tests_extend.support.aux_losses import (
    BALANCE,
    MICROBATCHES,
    TAKES_COUNT,
    assert_ours_ran,
    moe_config,
    moe_gpt,
    report,
    save,
    tracker,
    train_step,
)
from tests_extend.unit_tests.common import DistributedTest

NAMES = [BALANCE, "seq_load_balancing_loss", "global_load_balancing_loss", "z_loss"]
RECOMPUTED = {
    "recompute_granularity": "full",
    "recompute_method": "uniform",
    "recompute_num_layers": 1,
}


def logged(config, **options):
    """As Megatron's training loop reports, up to 0.19."""
    return report(
        1 / MICROBATCHES,
        num_layers=config.num_layers,
        moe_layer_freq=config.moe_layer_freq,
        mtp_num_layers=config.mtp_num_layers,
        **options,
    )


def stock_layers(replicas=1, **options):
    """Each loss by layer, averaged over ranks because older releases leave the z-loss local."""
    tracker().clear()
    config = moe_config(**options)
    with mega_adapt.stock():
        train_step(moe_gpt(config), replicas)
        log = logged(config)
    layers = torch.tensor([log.layers(name) for name in NAMES], dtype=torch.float64, device=DEVICE)
    dist.all_reduce(layers)
    return dict(zip(NAMES, (layers / dist.get_world_size()).tolist(), strict=True))


def assert_logs(log, expected, moe_layers):
    for name, layers in expected.items():
        assert log[name] == pytest.approx(sum(layers) / moe_layers, rel=1e-4), name
        assert log.layers(name) == pytest.approx(layers, rel=1e-4), name
    assert_ours_ran()


def step(replicas=1, **options):
    tracker().clear()
    config = moe_config(**options)
    train_step(moe_gpt(config), replicas)
    return config


DENSE = {"num_layers": 8, "moe_layer_freq": [0, 1, 1, 1, 1, 0, 1, 1]}


@pytest.fixture
def expected():
    """At TP2, on two ranks: eight would only repeat it."""

    def on_one_stage():
        initialize_model_parallel(2, 1)
        return stock_layers(num_layers=8), stock_layers(**DENSE)

    return run_on_ranks(on_one_stage, 2)[0]


class TestEightRanks(DistributedTest):
    world_size = 8

    @pytest.mark.slow
    def test_an_uneven_split_with_empty_and_dense_stages_logs_the_pp1_values(self, expected):
        # The first stage holds layer 5 alone, so it has no router in the second and third models.
        initialize_model_parallel(2, 4, virtual_pipeline_model_parallel_size=2)
        split = {"pipeline_num_transformer_layers": [[0, 1], [1, 1], [1, 1], [3, 0]]}
        assert_logs(logged(step(num_layers=8, **split)), expected[0], 8)

        config = step(**DENSE, **split, **RECOMPUTED)
        assert bool(tracker()) == (parallel_state.get_pipeline_model_parallel_rank() != 0)
        assert_logs(logged(config, force_initialize=True, track_names=NAMES), expected[1], 6)

        # Its six real layers are the first six of the first model.
        six = {name: [0, *each[:4], 0, *each[4:6]] for name, each in expected[0].items()}
        step(num_layers=8, noop_layers="0,5", **split)
        moe_utils.reduce_aux_losses_tracker_across_ranks()
        mean = moe_utils.get_mean(tracker()[BALANCE]["values"]).item() / MICROBATCHES
        assert mean == pytest.approx(sum(six[BALANCE]) / 6, rel=1e-4)
        assert_logs(logged(step(num_layers=8, noop_layers="0,5", **split)), six, 6)

    @pytest.mark.slow
    def test_three_dense_layers_first_on_eight_stages_with_and_without_mtp(self):
        model = {"num_layers": 16, "moe_layer_freq": [0] * 3 + [1] * 13}
        initialize_model_parallel(1, 1)
        expected = stock_layers(**model), stock_layers(**model, mtp_num_layers=1)
        initialize_model_parallel(1, 8)
        assert_logs(logged(step(**model)), expected[0], 13)
        log = logged(step(**model, mtp_num_layers=1), force_initialize=True, track_names=NAMES)
        assert_logs(log, expected[1], 14)

    @pytest.mark.slow
    def test_context_expert_and_data_parallel_ranks_log_the_pp1_values(self):
        model = {"num_layers": 3, "moe_layer_freq": [1, 1, 0], "replicas": 2}
        sizes = {"context_parallel_size": 2, "expert_model_parallel_size": 2}
        initialize_model_parallel(1, 1, **sizes)
        expected = stock_layers(**model)
        initialize_model_parallel(1, 2, **sizes)
        for groups in None, ProcessGroupCollection.use_mpu_process_groups():
            config = step(**model, pipeline_num_transformer_layers=[2, 1])
            assert_logs(logged(config, pg_collection=groups), expected, 2)


class TestOneRank(DistributedTest):
    world_size = 1

    def test_gradients_are_stocks_bit_for_bit(self):
        initialize_model_parallel(1, 1)
        mega_adapt.configure(disable="attention,layers,moe")  # their kernels round otherwise
        ours, stocks = (moe_gpt(moe_config(num_layers=2))[0] for _ in range(2))
        train_step([ours])
        assert status_of("TopKRouter.routing").ran
        with mega_adapt.stock():
            train_step([stocks])
        for mine, theirs in zip(ours.parameters(), stocks.parameters(), strict=True):
            # A GPU's atomic adds come in any order.
            exact = {} if mine.is_cuda else {"rtol": 0, "atol": 0}
            torch.testing.assert_close(mine.grad, theirs.grad, **exact)
        assert ours.decoder.layers[0].mlp.router.weight.grad.any()

    def test_the_mean_counts_each_mtp_router_once(self):
        initialize_model_parallel(1, 1)
        cases = [({}, 4), ({"moe_layer_freq": [1, 0]}, 1)]
        if hasattr(TransformerConfig, "mtp_use_repeated_layer"):
            cases.append(({"mtp_use_repeated_layer": True}, 3))
        for options, routers in cases:
            model = {"num_layers": 2, "mtp_num_layers": 2, **options}
            expected = stock_layers(**model)
            assert_logs(logged(step(**model)), expected, routers)

    def test_no_op_layers_stay_out_of_the_mean_until_another_model_records(self):
        initialize_model_parallel(1, 1)
        real = stock_layers(num_layers=2, mtp_num_layers=1)
        expected = {name: [0, *layers] for name, layers in real.items()}
        config = step(num_layers=3, mtp_num_layers=1, noop_layers={0})
        recorded = {name: entry["values"].clone() for name, entry in tracker().items()}
        assert logged(config)[BALANCE] == pytest.approx(sum(real[BALANCE]) / 3, rel=1e-4)
        if TAKES_COUNT:
            # As a CUDA graph's replay does, with no Python; then as the training loop reports.
            for name, entry in tracker().items():
                entry["values"] += recorded[name]
            log = report(1 / MICROBATCHES, num_layers=4, num_moe_layers=4, moe_layer_freq=1)
            assert_logs(log, expected, 3)
        save(BALANCE, 8.0, 1, 4)
        assert report(num_layers=3, mtp_num_layers=1)[BALANCE] == 2
