"""The example, run as a user runs it."""

import json
import re

import pytest

from examples import policy_loss
from tests_extend.harness.machine import ON_GPU, ROOT
from tests_extend.harness.processes import HERE, python, under_torchrun
from tests_extend.support.heads import budget

EXAMPLE = ROOT / "examples" / "train_gpt.py"
SMALL = "--layers 2 --hidden 64 --heads 4 --vocab-size 512 --seq-length 32 --micro-batch-size 4"
# At a rate of 1e-2 the run is chaotic: stock drifts 0.02 from itself after a last-bit change.
SMALL = [*SMALL.split(), "--lr", "3e-3"]
# On a GPU the model is bf16, where one rounding apart grows from step to step.
TRACKING = 2e-2 if ON_GPU else 2e-4


def printed_losses(output):
    return [
        float(loss) for loss in re.findall(r"^step +\S+ +loss +(\S+) .* tokens/s", output, re.M)
    ]


def test_the_demo_learns_and_follows_stock(tmp_path):
    report = tmp_path / "runs.json"
    output = python(
        ROOT / "examples" / "compare.py", *SMALL, "--steps", 30, "--json", report
    ).stdout
    stock, ours = json.loads(report.read_text()).values()
    assert ours["losses"][-1] < ours["losses"][0] - 1
    assert ours["losses"] == pytest.approx(stock["losses"], abs=TRACKING)
    assert re.search(r"^losses +on, ran", output, re.M)
    assert re.search(r"^attention +on, ran", output, re.M)
    assert re.search(r"^losses +off$", stock["status"], re.M)
    assert ("timings mean nothing" in output) != ON_GPU
    assert output.rindex("peak memory") > output.rindex("grad_buckets")
    assert max(map(len, output.splitlines())) <= 100


def example_on(ranks, tmp_path, flags, **settings):
    flags = "--log-interval", 1, *SMALL, *flags.split()
    return under_torchrun(tmp_path, ranks, EXAMPLE, *flags, **settings)


@pytest.mark.slow
def test_tp2_pp2_under_torchrun_follows_stock(tmp_path):
    def train(**settings):
        return example_on(4, tmp_path, "--tp 2 --pp 2 --micro-batches 2 --steps 8", **settings)

    (ours, ours_ran), (stock, stock_ran) = train(), train(MEGA_ADAPT_DISABLE="all")
    assert len(printed_losses(ours.stdout)) == 8
    assert printed_losses(ours.stdout) == pytest.approx(printed_losses(stock.stdout), abs=TRACKING)
    assert all("grad_buckets" in features for features in ours_ran)
    assert ["losses" in features.split() for features in ours_ran] == [False, False, True, True]
    assert stock_ran == [""] * 4
    assert ours.stderr.count(": losses active") == 1


@pytest.mark.slow
def test_an_moe_learns_under_an_uneven_split(tmp_path):
    split = "--pipeline-num-transformer-layers [[1,0],[1,1]] --noop-layers 1"
    flags = f"--pp 2 --layers 3 --micro-batches 2 --steps 30 --experts 4 {split}"
    result, ran = example_on(2, tmp_path, flags)
    losses = printed_losses(result.stdout)
    assert losses[-1] < losses[0] - 1
    assert all("aux_losses" in features and "pipeline_layers" in features for features in ran)
    # A fresh router spreads its tokens evenly. Counting the no-op layer would give two thirds.
    balance = float(re.findall(r"balancing loss (\S+)", result.stdout)[0])
    assert balance == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize(
    ("flags", "message"),
    [(["--tp", "2"], "torchrun --nproc-per-node 2"), (["--text", "short.txt"], "has 2 tokens")],
)
@pytest.mark.slow
def test_bad_flags_name_the_fix(flags, message, tmp_path):
    (tmp_path / "short.txt").write_bytes(b"two words")
    assert message in python(EXAMPLE, *flags, cwd=tmp_path, fails=True, **HERE).stderr


@pytest.mark.slow
def test_the_policy_example_learns_its_task(capsys):
    with budget(None):  # puts back the setting that the example changes
        assert policy_loss.main() > 0.9
    assert "step   1  reward 0.0" in capsys.readouterr().out
