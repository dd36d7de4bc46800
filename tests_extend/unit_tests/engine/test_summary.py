"""What rank 0 prints after a job's first steps."""

from tests_extend.commons import initialize_model_parallel

# isort: split
import mega_adapt
import pytest
import torch.distributed as dist

from tests_extend.harness.machine import HAS_TE
from tests_extend.harness.processes import HERE, run_code
from tests_extend.support.training import Job
from tests_extend.unit_tests.common import DistributedTest

HEADING = "mega_adapt after 3 steps"


def summary_of(job):
    assert HEADING not in job.train(2)
    printed = job.train(1)
    assert HEADING not in job.train(2)
    return printed.partition(HEADING)[2].partition("stack): ")[2]


class TestOneRank(DistributedTest):
    world_size = 1

    def test_a_plain_job_gets_one_line_without_the_features_that_it_has_no_use_for(self):
        initialize_model_parallel()
        assert summary_of(Job()) == "ran losses, grad_buckets, attention, optimizer, layers"

    def test_a_hook_on_one_linear_layer_costs_its_share_of_the_calls(self):
        initialize_model_parallel()
        job = Job()
        job.model.decoder.layers[0].mlp.linear_fc1.register_forward_hook(lambda *_: None)
        wanted = "layers In 12% of 48 calls, a linear layer runs its own code: ColumnParallelLinear"
        summary = summary_of(job)
        assert summary.endswith(f"{wanted} has hooks."), summary

    def test_it_names_the_option_that_brings_ours_back(self):
        initialize_model_parallel()
        mega_adapt.configure(disable="optimizer")
        summary = summary_of(Job(num_moe_experts=2, moe_expert_capacity_factor=1.0))
        assert "moe In all of 12 calls, stock's MoELayer.forward runs" in summary
        assert "To bring ours back, turn off moe_expert_capacity_factor." in summary
        assert "off optimizer. To bring one back, take it out of MEGA_ADAPT_DISABLE." in summary
        assert "optimizer," not in set(summary.partition(" In ")[0].split())


class TestTwoStages(DistributedTest):
    def test_rank_0_speaks_for_the_last_stage_too(self):
        initialize_model_parallel(1, 2)
        summary = summary_of(Job())
        assert (
            ("losses" in summary.replace(",", "").split())
            if dist.get_rank() == 0
            else summary == ""
        )


@pytest.mark.skipif(HAS_TE, reason="Megatron then has nothing to warn of")
@pytest.mark.parametrize(("disabled", "warns"), [("", False), ("optimizer,layers", True)])
def test_megatron_warns_only_of_fallbacks_that_we_do_not_serve(disabled, warns):
    code = "import mega_adapt, megatron.core.optimizer, megatron.core.models.gpt.gpt_layer_specs"
    printed = run_code(code, MEGA_ADAPT_DISABLE=disabled, **HERE).stderr
    assert ("Falling back to Torch optimizers" in printed) == warns
    assert warns or "Falling back" not in printed
