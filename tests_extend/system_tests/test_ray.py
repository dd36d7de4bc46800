"""Ray's workers and verl's, on a real cluster that never reaches beyond this machine."""

import json
import os
import tempfile
from importlib.util import find_spec

import mega_adapt
import pytest

from tests_extend.harness.machine import ROOT
from tests_extend.harness.processes import HERE, python, run_code, write_files

LOCAL = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # despite its name, it binds Ray to 127.0.0.1
    "GLOO_SOCKET_IFNAME": "lo",
    "RAY_DEDUP_LOGS": "0",
}
# A release of Ray that looks for another host fails the test, before it sends anything.
NO_OTHER_HOST = """
    import socket, sys

    def refuse(event, arguments):
        if event in ("socket.connect", "socket.sendto") and isinstance(arguments[1], tuple):
            host = arguments[1][0]
        elif event in ("socket.getaddrinfo", "socket.gethostbyname"):
            host = arguments[0]
        else:
            return
        if host not in (None, "", "127.0.0.1", "::1", "localhost", socket.gethostname()):
            with open(__file__ + ".refused", "a") as file:
                print(host, sys.argv[0], file=file)
            raise PermissionError(host)

    sys.addaudithook(refuse)
"""


@pytest.mark.parametrize(
    "drivers",
    [("ray", "verl"), pytest.param(("unasked", "own_hook", "megatron"), marks=pytest.mark.slow)],
    ids=" ".join,
)
@pytest.mark.slow
def test_actors_report_that_they_are_patched(tmp_path, drivers):
    if not (find_spec("ray") and find_spec("verl")):
        pytest.skip("needs Ray and verl")
    write_files(tmp_path, {"site/sitecustomize.py": NO_OTHER_HOST})
    job = ROOT / "tests_extend/system_tests/jobs/ray_job.py"
    options = {"cwd": tmp_path, "path": [tmp_path / "site"], "cold": True, "HOME": str(tmp_path)}
    with tempfile.TemporaryDirectory() as short:  # Ray's sockets need a short path
        python(job, short, *drivers, **options, **LOCAL, **HERE)
    assert not list(tmp_path.glob("site/*.refused"))
    for driver in drivers:
        log = (tmp_path / f"{driver}.log").read_text()
        assert (tmp_path / f"{driver}.json").exists(), log
        answer = json.loads((tmp_path / f"{driver}.json").read_text())
        expected = {
            "disabled": None if driver == "unasked" else ["head"],
            "own": "hook" if driver == "own_hook" else None,
        }
        assert answer["workers"] == [expected] * (2 if driver == "megatron" else 1)
        if driver == "megatron":
            assert answer["losses"] == ["mega_adapt"] * 2
            (line,) = [line for line in log.splitlines() if "mega_adapt" in line]
            assert "Worker pid=" in line
            assert "on all 2 ranks: losses active, head disabled" in line


def test_a_runtime_env_keeps_what_it_has_and_its_own_settings_win(monkeypatch):
    monkeypatch.setenv("MEGA_ADAPT_VERIFY", "1")
    monkeypatch.setenv("MEGA_ADAPT_DISABLE", "head")
    given = {"working_dir": None, "env_vars": {"A": "b", "MEGA_ADAPT_VERIFY": "2"}}
    before = json.dumps(given)
    result = mega_adapt.ray_runtime_env(given)
    assert json.dumps(given) == before
    assert result["working_dir"] is None
    assert result["env_vars"].items() >= {**given["env_vars"], "MEGA_ADAPT_DISABLE": "head"}.items()
    assert "PATH" not in result["env_vars"]
    assert mega_adapt.ray_runtime_env(result) == result


def test_a_setup_hook_that_is_given_by_name_still_runs(monkeypatch):
    calls = []
    monkeypatch.setattr(os, "their_hook", lambda: calls.append(1), raising=False)
    hook = "worker_process_setup_hook"
    mega_adapt.ray_runtime_env({hook: "os.their_hook"})[hook]()
    assert calls == [1]


def test_verls_line_leaves_another_runtime_env_hook_in_place_and_says_so():
    code = "import os, mega_adapt; print(os.environ.get('RAY_RUNTIME_ENV_HOOK'))"
    asked = {"VERL_USE_EXTERNAL_MODULES": "theirs,mega_adapt", "RAY_RUNTIME_ENV_HOOK": "their.hook"}
    result = run_code(code, cold=True, **asked)
    assert result.stdout == "their.hook\n"
    assert "may not reach verl's workers" in result.stderr
    assert run_code(code, cold=True, VERL_USE_EXTERNAL_MODULES="theirs").stdout == "None\n"
