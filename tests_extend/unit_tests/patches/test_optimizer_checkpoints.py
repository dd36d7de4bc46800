"""Saved at step 2 and resumed, steps 3 to 5 are those of a run that never stopped."""

import sys

import mega_adapt
import pytest
import torch
import torch.distributed as dist

from tests_extend.commons import initialize_model_parallel, status_of
from tests_extend.optimizers import FORMATS, Run
from tests_extend.unit_tests.common import DistributedTest
from tests_extend.unit_tests.launcher import run_on_ranks

pytestmark = pytest.mark.skipif(sys.version_info >= (3, 13), reason="stock loads no checkpoint")

MOE = {"num_moe_experts": 4, "moe_layer_freq": [0, 1]}
SHARDINGS = "dp_reshardable", "fully_reshardable"


def as_transformer_engine_saves(state):
    """A plain optimizer's state dict, with the count in the groups. Empty ones have none."""
    steps = {int(each.pop("step", 2)) for each in state["state"].values()}
    torchs = "amsgrad", "maximize", "foreach", "capturable", "differentiable", "fused"
    for group in state["param_groups"]:
        for name in *torchs, "decoupled_weight_decay":
            group.pop(name, None)
        group.update(step=max(steps), bias_correction=True)
    del state["param_groups"][0]["step"]


@pytest.mark.slow
def test_each_format_resumes_at_another_data_parallel_size(tmp_path):
    def save():
        initialize_model_parallel()
        for name, (distributed, sharding) in FORMATS.items():
            Run(distributed=distributed).train(2).save(tmp_path / name, sharding)

    def resume():
        initialize_model_parallel()
        for name, (distributed, sharding) in FORMATS.items():
            Run(distributed=distributed).load(tmp_path / name, sharding).train(3)

    run_on_ranks(save, 2)
    run_on_ranks(resume, 1)


class TestTwoRanks(DistributedTest):
    def test_each_format_resumes_with_the_same_bits(self, tmp_path):
        initialize_model_parallel()
        for name, (distributed, sharding) in FORMATS.items():
            options = {"dtype": torch.float16, "distributed": distributed, "loss_scale_window": 2}
            unbroken = Run(**options).train(2)
            unbroken.save(tmp_path / name, sharding)
            resumed = Run(**options).load(tmp_path / name, sharding).train(3)
            torch.testing.assert_close(resumed.state(), unbroken.train(3).state(), rtol=0, atol=0)
            assert resumed.optimizer.get_loss_scale() == 4096
        assert "stock" not in str(status_of("ChainedOptimizer.step"))

    @pytest.mark.slow
    def test_a_run_resumes_under_another_split_and_from_stocks_checkpoint(self, tmp_path):
        initialize_model_parallel()
        with mega_adapt.stock():
            run = Run().train(2)
            for sharding in SHARDINGS:
                run.save(tmp_path / sharding, sharding)
            Run(distributed=False).train(2).save(tmp_path / "plain")
        Run().load(tmp_path / "dp_reshardable", "dp_reshardable").train(3)
        for split in (2, 1), (1, 2):
            initialize_model_parallel(*split)
            Run().load(tmp_path / "fully_reshardable", "fully_reshardable").train(3)
        initialize_model_parallel(2)
        Run(distributed=False).load(tmp_path / "plain").train(3)

    def test_a_group_that_is_empty_on_one_data_parallel_rank_resumes(self, tmp_path):
        initialize_model_parallel()
        model = {"num_layers": 1}  # rank 1's half is all embedding, so it has no undecayed weight
        run = Run(model=model).train(2)
        assert all(group["params"] for group in run.optimizer.param_groups) != dist.get_rank()
        run.save(tmp_path, "dp_reshardable")
        resumed = Run(model=model).load(tmp_path, "dp_reshardable").train(3)
        torch.testing.assert_close(resumed.state(), run.train(3).state(), rtol=0, atol=0)


class TestFourRanks(DistributedTest):
    world_size = 4

    @pytest.mark.slow
    def test_the_count_survives_a_first_rank_that_holds_no_experts(self, tmp_path):
        initialize_model_parallel(1, 2, expert_model_parallel_size=2)
        run = Run(model=MOE).train(1)
        with mega_adapt.stock():
            run.train(1)
        assert bool(run.members[1].get_parameters()) == (dist.get_rank() > 1)
        for sharding in SHARDINGS:
            run.save(tmp_path / sharding, sharding)
            Run(model=MOE).load(tmp_path / sharding, sharding).train(3)

    @pytest.mark.slow
    def test_experts_resume_at_another_expert_parallel_size(self, tmp_path):
        initialize_model_parallel(2, expert_model_parallel_size=2, expert_tensor_parallel_size=1)
        Run(model=MOE).train(2).save(tmp_path, "fully_reshardable")
        initialize_model_parallel(expert_model_parallel_size=4)
        Run(model=MOE).load(tmp_path, "fully_reshardable").train(3)


class TestOneRank(DistributedTest):
    world_size = 1

    def test_a_plain_state_in_transformer_engines_layout_resumes(self, tmp_path):
        initialize_model_parallel()
        for dtype in torch.float32, torch.bfloat16:
            Run(dtype, distributed=False).train(2).save(tmp_path, "torch")
            saved = torch.load(tmp_path / "0.pt", weights_only=False)
            as_transformer_engine_saves(saved["optimizer"].get("optimizer", saved["optimizer"]))
            torch.save(saved, tmp_path / "0.pt")
            Run(dtype, distributed=False).load(tmp_path, "torch").train(3)

    def test_a_state_that_cannot_be_restored_is_reported_before_any_update(self, tmp_path):
        initialize_model_parallel()
        trained, run = Run().train(2), Run()
        run.optimizer.load_state_dict(trained.optimizer.state_dict())
        run.backward()
        with pytest.raises(RuntimeError, match="step 2 without Adam's moments"):
            run.optimizer.step()
        run.assert_follows()

        trained.save(tmp_path, "dp_reshardable")
        run = Run().load(tmp_path, "dp_reshardable")
        assert "not the model's weights" not in str(status_of("ChainedOptimizer.step"))
        main = run.optimizer.get_parameters()[0]
        main.copy_(main.roll(1))  # as if the saved parameters lay in another order
        run.backward()
        run.optimizer.step()
        assert "not the model's weights" in str(status_of("ChainedOptimizer.step"))

        state = Run(torch.float32, distributed=False).train(2).optimizer.state_dict()
        for entry in *state["state"].values(), *state["param_groups"]:
            entry.pop("step", None)
        Run(torch.float32, distributed=False).optimizer.load_state_dict(state)
        assert "no step count" in str(status_of("FP32Optimizer.load_state_dict"))
