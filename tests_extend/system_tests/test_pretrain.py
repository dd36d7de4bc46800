"""Megatron's own training loop, with checkpoints passed between stock and us."""

import re
import sys

import pytest
from megatron.core import package_info

from tests_extend.machine import ROOT
from tests_extend.processes import under_torchrun

RELEASE = package_info.MAJOR, package_info.MINOR
# A constant rate, so that a run that stops early takes the same steps.
FLAGS = """
--hidden-dropout 0 --attention-dropout 0 --seq-length 16 --log-interval 1 --save-interval 2
--lr-decay-style constant --override-opt-param-scheduler
"""
UNEVEN = "--pipeline-model-parallel-size 2 --pipeline-num-transformer-layers [3,1]"


@pytest.mark.skipif(RELEASE < (0, 21), reason="the example needs megatron-core 0.21")
@pytest.mark.skipif(sys.version_info >= (3, 13), reason="stock loads no checkpoint here")
def test_a_run_handed_from_stock_to_us_and_back_follows_an_unbroken_one(tmp_path):
    def train(steps, *flags, **settings):
        """The loss and gradient norm at each step, what ran, and the job's log."""
        script, flags = ROOT / "examples" / "pretrain.py", [*FLAGS.split(), *flags]
        job, ran = under_torchrun(tmp_path, 2, script, *flags, "--train-iters", steps, **settings)
        lines = re.findall(r"iteration +(\d+)/.* lm loss: (\S+) .* grad norm: (\S+)", job.stdout)
        return {int(i): (float(loss), float(norm)) for i, loss, norm in lines}, ran, job.stdout

    def assert_follows(steps, found):
        assert list(found) == steps
        for step, (loss, norm) in found.items():
            assert loss == pytest.approx(unbroken[step][0], rel=1e-5)
            assert norm == pytest.approx(unbroken[step][1], abs=1.5e-3)  # it has three decimals

    stocks, ours = tmp_path / "stock", tmp_path / "ours"
    unbroken, ran, _ = train(8, "--save", stocks, MEGA_ADAPT_DISABLE="all")
    assert ran == ["", ""]
    assert unbroken[8][0] < unbroken[1][0] - 0.5

    found, ran, _ = train(4, "--load", stocks, "--ckpt-step", 2, "--save", ours, *UNEVEN.split())
    assert_follows([3, 4], found)
    assert {"losses", "grad_buckets", "pipeline_layers"} <= set(ran[1].split())

    found, _, log = train(6, "--load", ours, MEGA_ADAPT_VERIFY="1")
    assert_follows([5, 6], found)
    assert "verified vocab_parallel_cross_entropy" in log
    assert "verified _ParamAndGradBucketGroup.start_grad_sync" in log

    found, ran, _ = train(6, "--load", ours, MEGA_ADAPT_DISABLE="all")
    assert_follows([5, 6], found)
    assert ran == ["", ""]
