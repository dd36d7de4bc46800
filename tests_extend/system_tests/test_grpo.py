"""examples/grpo.py learns through verl's functions, and its first step is the one without us."""

import re

import pytest
from mega_adapt._engine import lookup

from tests_extend.harness.machine import ROOT
from tests_extend.harness.processes import HERE, python


def train(steps, **variables):
    flags = "--steps", steps, "--questions", 3
    printed = python(ROOT / "examples" / "grpo.py", *flags, **HERE, **variables).stdout
    rows = re.findall(r"reward (\S+)  entropy (\S+)  gradient (\S+)", printed)
    return [[float(figure) for figure in row] for row in rows], printed.splitlines()[-1]


@pytest.mark.slow
@pytest.mark.skipif(not lookup.find_spec("verl"), reason="verl is not installed")
def test_the_reward_rises_from_verls_own_first_step():
    steps, served = train(6)
    assert served.count("verl.utils.megatron.tensor_parallel:vocab_parallel_") == 2
    assert steps[-1][0] > steps[0][0] + 0.3

    (first,), served = train(1, MEGA_ADAPT_DISABLE="rl,losses", TORCHDYNAMO_DISABLE="1")
    assert served.endswith("none of verl's functions")
    assert steps[0] == pytest.approx(first, rel=1e-4)
