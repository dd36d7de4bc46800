"""The harness itself: pooled ranks, warm interpreters, and a pytest run of its own."""

import contextlib
import os
import re
import subprocess
from unittest import mock

import mega_adapt
import pytest
import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.models.gpt import GPTModel

from tests_extend.commons import initialize_model_parallel
from tests_extend.harness.launcher import run_on_ranks
from tests_extend.harness.processes import python, run_code, write_files
from tests_extend.support.models import loss_and_gradients, small_gpt

SAMPLE = """
    import os, subprocess, time
    import pytest, torch, torch.distributed as dist
    from tests_extend.unit_tests.common import DistributedTest

    def record(pid):
        with open(os.environ["PIDS"], "a") as file:
            print(pid, file=file)

    @pytest.fixture
    def answer(monkeypatch):
        monkeypatch.setenv("FROM_FIXTURE", "yes")
        return 42

    class TestSample(DistributedTest):
        world_size = 2

        @pytest.mark.parametrize("function", [lambda x: x + 1, abs], ids=["add", "abs"])
        def test_fixtures(self, function, answer):
            record(os.getpid())
            total = torch.tensor([function(dist.get_rank())], device="cuda")
            dist.all_reduce(total)
            assert (total.item(), answer) == (function(0) + function(1), 42)
            assert os.environ["FROM_FIXTURE"] == "yes"

        @pytest.mark.skip
        def test_marked(self):
            assert False

        def test_skips(self):
            pytest.skip("on a rank")

        def test_one_rank_fails(self):
            record(os.getpid())
            if dist.get_rank() == 1:
                raise KeyError("only" + " here")
            time.sleep(600)

        def test_skip_does_not_hide_failure(self):
            if dist.get_rank() == 0:
                pytest.skip()
            assert False

        def test_dies(self):
            if dist.get_rank() == 1:
                os._exit(0)

    class TestHang(DistributedTest):
        timeout = 60 if torch.cuda.is_available() else 10  # there, each rank imports Megatron

        def test_hangs(self):
            record(subprocess.Popen(["sleep", "600"]).pid)
            if dist.get_rank() == 1:
                time.sleep(600)
"""


def is_running(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", pid], capture_output=True, text=True).stdout
    return state.strip()[:1] not in ("", "Z")


@pytest.mark.slow
def test_outcomes_tracebacks_and_clean_up(tmp_path):
    write_files(tmp_path, {"test_sample.py": SAMPLE})
    pids = tmp_path / "pids"
    output = python("-m", "pytest", "-v", cwd=tmp_path, fails=True, PIDS=str(pids)).stdout
    assert dict(re.findall(r"::(test_\S+) ([A-Z]+)", output)) == {
        "test_fixtures[add]": "PASSED",
        "test_fixtures[abs]": "PASSED",
        "test_marked": "SKIPPED",
        "test_skips": "SKIPPED",
        "test_one_rank_fails": "FAILED",
        "test_skip_does_not_hide_failure": "FAILED",
        "test_dies": "FAILED",
        "test_hangs": "FAILED",
    }
    assert re.search(r"Rank 1 failed:\nTraceback.*?KeyError: 'only here'", output, re.DOTALL)
    assert "died with exit code 0" in output
    assert re.search(r"Rank 1 hung.*?in test_hangs", output, re.DOTALL)
    assert len(pids.read_text().split()) == 8
    assert not [pid for pid in pids.read_text().split() if is_running(pid)]


def observe():
    return {
        "process": os.getpid(),
        "status": [tuple(vars(row).values()) for row in mega_adapt.status()],
        "initialised": parallel_state.is_initialized(),
        "groups": dist.get_pg_count(),
        "variable": os.environ.get("LEFT_BEHIND"),
        "functions": [id(GPTModel.forward), id(dist.barrier), id(torch.cuda.synchronize)],
        "added": hasattr(GPTModel, "left_behind"),
        "type": torch.get_default_dtype(),
        "random": torch.rand(()).item(),
    }


def leave_a_mess():
    initialize_model_parallel(2)
    loss_and_gradients(small_gpt())
    assert any(row.ran for row in mega_adapt.status() if row.feature == "losses")
    mega_adapt.configure(disable="losses")
    mega_adapt.register_patch("megatron.core.models.gpt.gpt_model:GPTModel.forward", lambda _: abs)
    GPTModel.left_behind = os.environ["LEFT_BEHIND"] = "yes"
    dist.barrier = None
    mock.patch("torch.cuda.synchronize").start()


def test_the_next_test_gets_the_same_processes_and_nothing_of_the_last():
    before = run_on_ranks(observe, 2)
    run_on_ranks(leave_a_mess, 2)
    assert run_on_ranks(observe, 2) == before


@pytest.mark.parametrize(
    "spoil",
    [
        lambda: torch.set_default_dtype(torch.float64),
        lambda: subprocess.Popen(["sleep", "600"]).pid,
        lambda: pytest.xfail("it may have stopped anywhere"),
    ],
    ids=["torch's settings", "a child", "no result"],
)
def test_a_rank_that_cannot_be_reset_is_replaced(spoil):
    before = run_on_ranks(os.getpid, 1)
    with contextlib.suppress(pytest.xfail.Exception):
        run_on_ranks(spoil, 1)
    assert run_on_ranks(os.getpid, 1) != before


def test_fresh_ranks_are_new_and_leave_the_pool_alone():
    pooled, fresh, again = (run_on_ranks(os.getpid, 1, fresh=each) for each in (False, True, False))
    assert pooled == again != fresh
    assert not is_running(str(*fresh))


@pytest.mark.parametrize("cold", [False, True])
def test_a_warm_interpreter_acts_as_a_cold_one(tmp_path, cold):
    script = "import os, sys; print(__name__, sys.argv[1:], os.environ['A'], os.getcwd()); exit(3)"
    write_files(tmp_path, {"lib/script.py": script})
    options = {"path": [tmp_path / "lib"], "cwd": tmp_path, "cold": cold, "fails": True, "A": "b"}
    for start in ["lib/script.py"], ["-m", "script"], ["-c", script]:
        result = python(*start, "-x", "y z", **options)
        assert (result.returncode, result.stdout) == (3, f"__main__ ['-x', 'y z'] b {tmp_path}\n")
    loaded = "import sys; print(*{'torch', 'megatron', 'mega_adapt'} & set(sys.modules))"
    assert run_code(loaded, cold=cold).stdout.split() == ([] if cold else ["torch"])
