"""DistributedTest itself, seen from a pytest run of its own."""

import re
import subprocess

import pytest

from tests_extend.processes import python, write_files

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
        timeout = 10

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
