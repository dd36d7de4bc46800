"""Megatron's own training loop, with checkpoints passed between stock and us."""

import importlib.util
import os
import re
import sys

import pytest

from tests_extend.harness.machine import ROOT
from tests_extend.harness.processes import HERE, python, under_torchrun
from tests_extend.support.release import RELEASE

HAS_TE = importlib.util.find_spec("transformer_engine") is not None
# A constant rate, so that a run that stops early takes the same steps.
FLAGS = """
--hidden-dropout 0 --attention-dropout 0 --seq-length 16 --log-interval 1 --save-interval 2
--lr-decay-style constant --use-checkpoint-opt-param-scheduler
"""
UNEVEN = "--pipeline-model-parallel-size 2 --pipeline-num-transformer-layers [3,1]"
NO_KERNELS = """
--transformer-impl local --no-persist-layer-norm --no-masked-softmax-fusion --no-rope-fusion
--no-gradient-accumulation-fusion
"""
# Megatron-LM's example, at small sizes, with a schedule in steps.
LLAMA_3 = """
--use-mcore-models --num-layers 2 --ffn-hidden-size 224 --group-query-attention
--num-query-groups 2 --kv-channels 16 --rotary-base 1000000 --rotary-percent 1.0 --swiglu
--normalization RMSNorm --init-method-std 0.0134 --attention-backend fused --apply-layernorm-1p
--untie-embeddings-and-output-weights --min-lr 0.00001 --decoupled-lr 5e-3
--decoupled-min-lr 4.5e-5 --clip-grad 1.0 --weight-decay 0.1 --adam-beta1 0.9 --adam-beta2 0.95
--bf16 --grad-reduce-in-bf16 --cross-entropy-loss-fusion --calculate-per-token-loss --manual-gc
--empty-unused-memory-level 1 --exit-duration-in-mins 235 --tensor-model-parallel-size 2
--context-parallel-size 1 --sequence-parallel --use-distributed-optimizer --overlap-grad-reduce
--overlap-param-gather --no-create-attention-mask-in-dataloader --log-throughput
--ckpt-format torch_dist --distributed-timeout-minutes 60 --global-batch-size 4
--profile --profile-step-start 4 --profile-step-end 6
"""
FP8 = "--fp8-format hybrid --fp8-amax-history-len 1024 --fp8-amax-compute-algo max"


pytestmark = pytest.mark.skipif(RELEASE < (0, 21), reason="the example needs megatron-core 0.21")


def train(folder, steps, *flags, **settings):
    """The loss and gradient norm at each step, what ran, and the job's log."""
    flags = *FLAGS.split(), *flags, "--train-iters", steps
    job, ran = under_torchrun(folder, 2, ROOT / "examples" / "pretrain.py", *flags, **settings)
    lines = re.findall(r"iteration +(\d+)/.* lm loss: (\S+) .* grad norm: (\S+)", job.stdout)
    return {int(i): (float(loss), float(norm)) for i, loss, norm in lines}, ran, job.stdout


def train_on_stock(folder, steps, *flags):
    """Stock needs its flags, and runs `make` where the wheel has no Makefile."""
    (folder / "make").write_text("#!/bin/sh\n")
    (folder / "make").chmod(0o700)
    path = f"{folder}{os.pathsep}{os.environ['PATH']}"
    return train(folder, steps, *NO_KERNELS.split(), *flags, MEGA_ADAPT_DISABLE="all", PATH=path)


@pytest.mark.skipif(sys.version_info >= (3, 13), reason="stock loads no checkpoint here")
@pytest.mark.slow
def test_a_run_handed_from_stock_to_us_and_back_follows_an_unbroken_one(tmp_path):
    """Ours has Megatron's default kernels, and so Transformer Engine's layer spec."""

    def assert_follows(steps, found):
        assert list(found) == steps
        for step, (loss, norm) in found.items():
            assert loss == pytest.approx(unbroken[step][0], rel=1e-5)
            assert norm == pytest.approx(unbroken[step][1], abs=1.5e-3)  # it has three decimals

    stocks, ours = tmp_path / "stock", tmp_path / "ours"
    unbroken, ran, _ = train_on_stock(tmp_path, 8, "--save", stocks)
    assert ran == ["", ""]
    assert unbroken[8][0] < unbroken[1][0] - 0.5

    found, ran, _ = train(
        tmp_path, 4, "--load", stocks, "--ckpt-step", 2, "--save", ours, *UNEVEN.split()
    )
    assert_follows([3, 4], found)
    assert {"losses", "layers", "grad_buckets", "pipeline_layers"} <= set(ran[1].split())

    found, _, log = train(tmp_path, 6, "--load", ours, MEGA_ADAPT_VERIFY="1")
    assert_follows([5, 6], found)
    assert "verified vocab_parallel_cross_entropy" in log
    assert "verified _ParamAndGradBucketGroup.start_grad_sync" in log

    found, ran, _ = train_on_stock(tmp_path, 6, "--load", ours)
    assert_follows([5, 6], found)
    assert ran == ["", ""]


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["", FP8], ids=["bf16", "fp8"])
def test_the_flags_of_the_llama_3_example_train_and_resume(tmp_path, precision):
    flags = *LLAMA_3.split(), *precision.split(), "--save-interval", 4, "--save", tmp_path / "saved"
    unbroken, ran, _ = train(tmp_path, 6, *flags)
    assert unbroken[6][0] < unbroken[1][0] - 0.5
    assert {"layers", "losses", *(() if HAS_TE else ["attention"])} <= set(ran[0].split())
    assert ("fp8" in ran[0].split()) == (bool(precision) and not HAS_TE)
    flags += () if HAS_TE else ("--tp-comm-overlap",)  # it too only chooses a kernel
    flags += "--load", tmp_path / "saved", "--ckpt-step", 4
    # Transformer Engine has pickled its scales, and reads those only from a trusted checkpoint.
    resumed, _, _ = train(tmp_path, 6, *flags, NVTE_ALLOW_UNSAFE_PICKLE_EXTRA_STATE="1")
    for step in 5, 6:
        assert resumed[step] == pytest.approx(unbroken[step], rel=1e-3)


@pytest.mark.slow
@pytest.mark.skipif(HAS_TE, reason="it is installed")
def test_one_error_names_every_flag_that_needs_transformer_engine():
    flags, script = (
        ("--fp8-recipe", "mxfp8", "--fp8-param-gather", "--qk-clip"),
        ROOT / "examples/pretrain.py",
    )
    job = python(script, *LLAMA_3.split(), "--fp8-format", "hybrid", *flags, fails=True, **HERE)
    error = job.stderr.splitlines()[-1]
    assert all(flag in error for flag in flags), error
