"""Megatron's own training loop resumes its distributed optimizer, whichever stack it is on."""

import re
import sys

import pytest
from megatron.core import package_info

from tests_extend.harness.machine import ROOT
from tests_extend.harness.processes import HERE, TORCHRUN, python, under_torchrun

EXAMPLE = ROOT / "examples" / "pretrain.py"
FLAGS = """
--bf16 --use-distributed-optimizer --num-layers 1 --seq-length 16 --global-batch-size 4
--train-iters 5 --log-interval 1 --save-interval 2
"""
# At step 4, when the tensors are on the disk and their index is not.
KILLED_WHILE_SAVING = f"""
import os, runpy, signal
from torch.distributed.checkpoint import FileSystemWriter

def finish(self, *args, whole=FileSystemWriter.finish, **kwargs):
    if "iter_0000004" in str(self.path):
        os.kill(os.getpid(), signal.SIGKILL)
    return whole(self, *args, **kwargs)

FileSystemWriter.finish = finish
runpy.run_path({str(EXAMPLE)!r}, run_name="__main__")
"""
pytestmark = [
    pytest.mark.skipif((package_info.MAJOR, package_info.MINOR) < (0, 21), reason="needs 0.21"),
    pytest.mark.skipif(sys.version_info >= (3, 13), reason="stock loads no checkpoint here"),
]


def train(folder, *flags):
    """The loss and gradient norm of each step, as they were logged."""
    job, (ran,) = under_torchrun(folder, 1, EXAMPLE, *FLAGS.split(), *flags)
    assert "optimizer" in ran.split()
    return re.findall(r"iteration +(\d+)/.* lm loss: (\S+) .* grad norm: (\S+)", job.stdout)


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    steps = train(folder, "--save", folder / "saved")
    assert len(steps) == 5
    return steps, folder / "saved"


def test_steps_3_to_5_are_those_of_a_run_that_never_stopped(unbroken, tmp_path):
    steps, saved = unbroken
    assert train(tmp_path, "--load", saved, "--ckpt-step", 2) == steps[2:]


@pytest.mark.slow
def test_a_save_that_is_killed_half_way_leaves_the_earlier_one_usable(unbroken, tmp_path):
    script, saved = tmp_path / "killed.py", tmp_path / "saved"
    script.write_text(KILLED_WHILE_SAVING)
    python(*TORCHRUN, 1, script, *FLAGS.split(), "--save", saved, fails=True, **HERE)
    assert {file.suffix for file in (saved / "iter_0000004").iterdir()} == {".distcp"}
    assert train(tmp_path, "--load", saved, "--save", saved) == unbroken[0][2:]
