"""Real training under our splits, against stock Megatron on one stage."""

import random

import mega_adapt
import pytest
import torch.distributed as dist
from megatron.core import dist_checkpointing
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec

from tests_extend.commons import as_arrays, initialize_model_parallel, status_of
from tests_extend.harness.launcher import run_on_ranks
from tests_extend.support.pipelines import Pipeline, assert_same_steps, small_config
from tests_extend.unit_tests.common import DistributedTest

MOE = {"num_moe_experts": 2, "moe_router_topk": 2, "moe_aux_loss_coeff": 0.01}
FULL_RECOMPUTE = {
    "recompute_granularity": "full",
    "recompute_method": "uniform",
    "recompute_num_layers": 1,
}


def check_against_one_stage(split, noop_layers=(), tp=1, tied=False, steps=2, **options):
    """The reference has none of our options: its no-op layers are simply not there."""
    layers = sum(map(sum, split))
    real = [index for index in range(layers) if index not in noop_layers]

    def with_the_split():
        ours = {"pipeline_num_transformer_layers": str(split), "noop_layers": noop_layers}
        pipeline = Pipeline(small_config(layers, tp, len(split), **ours, **options), tied)
        by_chunk = zip(*pipeline.layer_numbers(), strict=True)
        assert [n - 1 for column in by_chunk for numbers in column for n in numbers] == real
        found = [pipeline.step(seed) for seed in range(steps)]
        assert status_of("TransformerBlock._build_layers").ran
        return as_arrays(found)

    def on_one_stage():
        if "moe_layer_freq" in options:
            options["moe_layer_freq"] = [options["moe_layer_freq"][index] for index in real]
        with mega_adapt.stock():
            reference = Pipeline(small_config(len(real), tp, **options), tied)
            return as_arrays([reference.step(seed) for seed in range(steps)])

    expected = run_on_ranks(on_one_stage, tp)  # more ranks would only repeat it
    for rank, found in enumerate(run_on_ranks(with_the_split, tp * len(split))):
        assert_same_steps(found, expected[rank % tp])


CASES = {
    "30 layers on 4 stages": {"split": [[8], [8], [7], [7]], "steps": 1},
    "only the embedding, nothing, and only the loss": {"split": [[0], [3], [0], [0]], "tied": True},
    "interleaved, tied, recomputed": {
        "split": [[0, 1], [1, 1], [1, 1], [3, 0]],
        "tied": True,
        **FULL_RECOMPUTE,
    },
    "only MTP and the loss, after a dense layer": {
        "split": [[1, 0], [0, 1], [1, 1], [0, 0]],
        "mtp_num_layers": 1,
        "moe_layer_freq": [1, 0, 1, 0],
        "tied": True,
        **MOE,
    },
    "no-op layers, some alone on a chunk": {
        "split": [[1], [2], [3], [2]],
        "noop_layers": [0, 1, 2, 4, 7],
    },
    "no-op layers, recomputed": {
        "split": [[1, 1], [2, 1], [0, 1], [1, 1]],
        "noop_layers": [0, 2, 5, 7],
        **FULL_RECOMPUTE,
    },
    "a no-op last layer with MTP": {
        "split": [[2], [1], [1], [1]],
        "noop_layers": [4],
        "mtp_num_layers": 2,
    },
    "a no-op last layer on the stage before MTP": {
        "split": [[2], [1], [1], [0]],
        "noop_layers": [0, 3],
        "mtp_num_layers": 1,
        "moe_layer_freq": [1, 0, 1, 1],
        "tied": True,
        **MOE,
    },
    "sequence parallelism, MoE and MTP": {
        "split": [[1], [3]],
        "noop_layers": [2],
        "tp": 2,
        "sequence_parallel": True,
        "mtp_num_layers": 1,
        "moe_layer_freq": [0, 1, 1, 1],
        **MOE,
    },
}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.slow_but(
    "only the embedding, nothing, and only the loss",
    "interleaved, tied, recomputed",
    "a no-op last layer with MTP",
)
def test_losses_and_gradients_equal_one_stages(case):
    check_against_one_stage(**CASES[case])


@pytest.mark.slow
def test_random_splits():
    draw = random.Random(0)
    for _ in range(4):
        chunks = draw.randint(1, 3)
        split = [[draw.choice([0, 0, 1, 2]) for _ in range(chunks)] for _ in range(4)]
        split[draw.randrange(4)][0] += 2
        layers = sum(map(sum, split))
        noop_layers = draw.sample(range(layers), draw.randrange(layers))
        check_against_one_stage(split, noop_layers, tied=draw.random() < 0.5, steps=1)


class TestSplits(DistributedTest):
    world_size = 4

    def test_chunks_that_megatron_was_not_told_of_are_refused(self):
        initialize_model_parallel(1, 4)
        config = small_config(8, pp=4, pipeline_num_transformer_layers="[[1,1]*4]")
        with pytest.raises(ValueError, match="virtual_pipeline_model_parallel_size=2"):
            GPTModel(config, get_gpt_layer_local_spec(), 96, 8, pre_process=False, vp_stage=1)


def state_of(pipeline):
    metadata = {"dp_cp_group": pipeline.wrapped[0].dp_cp_group}
    return {
        f"model{index}": model.sharded_state_dict(metadata=metadata)
        for index, model in enumerate(pipeline.models)
    }


def save(pipeline, folder):
    folder.mkdir(exist_ok=True)
    dist_checkpointing.save(state_of(pipeline), str(folder))
    dist.barrier()


def load(pipeline, folder):
    state = dist_checkpointing.load(state_of(pipeline), str(folder))
    for index, model in enumerate(pipeline.models):
        model.load_state_dict(state.get(f"model{index}", {}))
    return pipeline


def pipeline_of(split, seed, **options):
    config = small_config(6, pp=len(split), pipeline_num_transformer_layers=split, **options)
    return Pipeline(config, tied=True, seed=seed)


class TestCheckpoints(DistributedTest):
    world_size = 4

    def test_they_load_under_any_split_and_in_stock(self, tmp_path):
        even = Pipeline(small_config(6, pp=2), tied=True)
        even.step(0)
        save(even, tmp_path / "even")
        expected = [even.step(1), even.step(2)]

        uneven = load(pipeline_of([0, 3, 2, 1], seed=1), tmp_path / "even")
        assert_same_steps([uneven.step(1)], expected[:1])
        save(uneven, tmp_path / "uneven")
        interleaved = load(pipeline_of([[0, 1], [1, 1], [0, 0], [3, 0]], 2), tmp_path / "uneven")
        assert_same_steps([interleaved.step(2)], expected[1:])

        mega_adapt.configure(disable="all")
        stock = load(Pipeline(small_config(6), tied=True, seed=3), tmp_path / "uneven")
        assert_same_steps([stock.step(2)], expected[1:])

    def test_noop_layers_keep_their_numbers_and_have_no_keys(self, tmp_path):
        first = pipeline_of([3, 3], seed=0, noop_layers="0,3")
        save(first, tmp_path)
        expected = [first.step(0)]
        keys = dist_checkpointing.load_tensors_metadata(str(tmp_path))
        numbers = {key.split(".")[2] for key in keys if key.startswith("decoder.layers.")}
        assert numbers == {"1", "2", "4", "5"}

        second = load(pipeline_of([1, 2, 1, 2], seed=1, noop_layers="0,3"), tmp_path)
        assert_same_steps([second.step(0)], expected)
        with pytest.raises(BaseException, match=r"decoder\.layers\.3\."):
            load(pipeline_of([6], seed=1, noop_layers="0"), tmp_path)
