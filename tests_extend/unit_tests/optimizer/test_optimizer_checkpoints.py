"""Saved at step 2 and resumed, steps 3 to 5 are those of a run that never stopped."""

import sys

import mega_adapt
import pytest
import torch
import torch.distributed as dist
from megatron.core import dist_checkpointing
from megatron.core.dist_checkpointing import ShardedTensor

from tests_extend.commons import initialize_model_parallel, status_of
from tests_extend.harness.launcher import run_on_ranks
from tests_extend.harness.machine import DEVICE
from tests_extend.support.optimizers import FORMATS, Run, gpt
from tests_extend.unit_tests.common import DistributedTest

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


def drop_the_count(state):
    for entry in *state.get("state", {}).values(), *state["param_groups"]:
        entry.pop("step", None)


def weights_of(run):
    return [weight.detach().clone() for weight in run.slices]


def assert_step_is_refused(run, cause):
    run.backward()
    before = weights_of(run)
    with pytest.raises(RuntimeError, match=cause):
        run.optimizer.step()
    torch.testing.assert_close(weights_of(run), before, rtol=0, atol=0)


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
    def test_fully_reshardable_state_survives_the_padding_between_buckets(self, tmp_path):
        initialize_model_parallel()
        run = Run(buckets={"overlap_grad_reduce": True, "bucket_size": 1000})
        buckets = run.ddp.buffers[0].buckets[:-1]
        assert any(each.grad_data.numel() > each.numel_unpadded for each in buckets)
        run.train(2).save(tmp_path, "fully_reshardable")
        Run().load(tmp_path, "fully_reshardable").train(2)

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

    @pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
    def test_state_in_the_other_specs_order_is_refused_on_every_rank(self, tmp_path, dtype):
        initialize_model_parallel()
        for te_spec in True, False:
            # Rank 1's half is all embedding, which lies alike in both specs.
            same, other = ({"num_layers": 1, "te_spec": it} for it in (te_spec, not te_spec))
            folder, trained = tmp_path / str(te_spec), Run(dtype, model=same).train(2)
            trained.save(folder, "dp_reshardable")
            Run(dtype, model=same).load(folder, "dp_reshardable").train(1)
            run = Run(dtype, model=other)
            with pytest.raises(RuntimeError, match="another layer spec"):
                run.load(folder, "dp_reshardable")
            run.reference = trained.reference
            for weight in run.slices:
                weight.main_param = None
            run.assert_follows()  # the model has the checkpoint's weights

    @pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
    def test_the_order_is_checked_also_if_the_model_is_loaded_last(self, tmp_path, dtype):
        initialize_model_parallel()
        trained = Run(dtype, model={"te_spec": True}).train(2)
        trained.save(tmp_path, "torch")
        saved = {piece.key + str(piece.global_offset): it for it, piece in trained.slices.items()}
        for te_spec in False, True:
            run = Run(dtype, model={"te_spec": te_spec})
            run.optimizer.load_state_dict(trained.optimizer.state_dict())
            run.optimizer.load_parameter_state(tmp_path / "moments.pt")
            run.reference = trained.reference
            for weight, piece in run.slices.items():
                weight.data.copy_(saved[piece.key + str(piece.global_offset)])
            if te_spec:
                run.train(1)
            else:
                assert_step_is_refused(run, "another layer spec")

    def test_experts_that_lost_their_count_get_the_dense_optimizers(self, tmp_path):
        initialize_model_parallel(expert_model_parallel_size=2)
        Run(distributed=False, model=MOE).train(2).save(tmp_path, "torch")
        saved = torch.load(file := tmp_path / f"{dist.get_rank()}.pt", weights_only=False)
        drop_the_count(saved["optimizer"][1]["optimizer"])
        torch.save(saved, file)
        Run(distributed=False, model=MOE).load(tmp_path, "torch").train(2)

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


@pytest.mark.slow
def test_a_stage_without_parameters_saves_and_resumes(tmp_path):
    def save_and_resume():
        initialize_model_parallel(1, 3)
        model = {"pipeline_num_transformer_layers": "[1,0,1]"}
        for sharding in SHARDINGS:
            trained, run = Run(model=model).train(2), Run(model=model)
            trained.save(tmp_path / sharding, sharding)
            saved = dist_checkpointing.load(run._checkpoint(sharding, True), tmp_path / sharding)
            run.model.load_state_dict(saved.get("model", {}), strict=False)
            run.optimizer.load_state_dict(saved["optimizer"])
            run.reference = trained.reference
            run.train(1)

    run_on_ranks(save_and_resume, 3)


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

    def test_a_state_that_cannot_be_restored_is_refused_before_any_update(self, tmp_path):
        initialize_model_parallel()
        trained, run = Run().train(2), Run()
        run.optimizer.load_state_dict(trained.optimizer.state_dict())
        assert_step_is_refused(run, "step 2 without Adam's moments")

        trained.save(tmp_path, "dp_reshardable")
        run = Run().load(tmp_path, "dp_reshardable")
        run.model.embedding.word_embeddings.weight.data.neg_()  # the step would undo this
        assert_step_is_refused(run, "reload_model_params")
        run.optimizer.reload_model_params()
        assert run.optimizer.step()[0]

    def test_moments_without_a_count_are_refused_unless_they_are_blank(self, tmp_path):
        initialize_model_parallel()
        for distributed in False, True:
            Run(distributed=distributed).train(2).save(tmp_path, "torch")
            saved = torch.load(tmp_path / "0.pt", weights_only=False)
            drop_the_count(saved["optimizer"]["optimizer"])
            torch.save(saved, tmp_path / "0.pt")
            run = Run(distributed=distributed).load(tmp_path, "torch")
            assert_step_is_refused(run, "without a step count")

        state = Run(distributed=False).train(2).optimizer.state_dict()["optimizer"]
        drop_the_count(state)
        for moments in state["state"].values():
            torch._foreach_zero_(list(moments.values()))
        run = Run(distributed=False)
        run.optimizer.load_state_dict({**run.optimizer.state_dict(), "optimizer": state})
        run.train(2)

    def test_low_bits_in_the_other_specs_order_are_refused_by_the_keys(self, tmp_path):
        initialize_model_parallel()

        def state(te_spec):
            bits = torch.zeros(8, dtype=torch.int16, device=DEVICE)
            shard = ShardedTensor.from_rank_offsets("optimizer.gbuf_idx_0.param", bits)
            return {"model": gpt(torch.bfloat16, te_spec).sharded_state_dict(), "bits": shard}

        for te_spec in False, True:
            (folder := tmp_path / str(te_spec)).mkdir()
            dist_checkpointing.save(state(te_spec), str(folder))
            dist_checkpointing.load(state(te_spec), str(folder))
            with pytest.raises(RuntimeError, match="other layer spec"):
                dist_checkpointing.load(state(not te_spec), str(folder))
