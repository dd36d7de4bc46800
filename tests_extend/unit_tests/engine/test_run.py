"""`python -m mega_adapt run`, and the processes below it."""

import os
import signal
import sys
import venv
from pathlib import Path

import pytest
from mega_adapt._engine.process import PROCESS
from mega_adapt._workers.site import sitecustomize

from tests_extend.harness.processes import HERE, TORCHRUN, python, write_files

# The package `megatron` is empty, so importing it costs nothing.
WHO_AM_I = """
    import sys
    before = "mega_adapt" in sys.modules
    import megatron
    print(before, "mega_adapt" in sys.modules, flush=True)
"""
SURROUNDINGS = """
    import json, sys
    is_main = vars(sys.modules["__main__"]) is globals()
    print(json.dumps([sys.argv, sys.path, __name__, is_main, __spec__ and __spec__.name]))
    sys.exit(3)
"""


def run(*words, **options):
    return python("-m", "mega_adapt", "run", *words, cold=True, **options)


def executable(file, text):
    file.write_text(text)
    file.chmod(0o700)
    return file


@pytest.mark.slow
def test_real_ranks_below_a_subprocess_and_torchrun_are_patched_and_say_so_once(tmp_path):
    """As ms-swift's command starts them. The script uses torch before it imports Megatron."""
    launcher = """
        import subprocess, sys
        sys.exit(subprocess.run([sys.executable, *sys.argv[1:]]).returncode)
    """
    rank = """
        import pathlib, sys, torch
        torch.distributed.init_process_group("gloo" if torch.cuda.device_count() else "nccl")
        from megatron.core import parallel_state, tensor_parallel
        parallel_state.initialize_model_parallel()
        author = tensor_parallel.vocab_parallel_cross_entropy.__globals__["__name__"]
        pathlib.Path(str(torch.distributed.get_rank())).write_text(author.split(".")[0])
    """
    write_files(tmp_path, {"launcher.py": launcher, "rank.py": rank})
    words = "launcher.py", *TORCHRUN, 2, "rank.py"
    printed = run(*words, cwd=tmp_path, MEGA_ADAPT_DISABLE="head", **HERE).stderr
    assert [(tmp_path / rank).read_text() for rank in "01"] == ["mega_adapt"] * 2
    (line,) = [line for line in printed.splitlines() if "mega_adapt" in line]
    assert "on all 2 ranks: losses active, head disabled" in line


@pytest.mark.parametrize(
    "target", [["folder/script.py"], ["-m", "folder.script"], ["-m", "folder"]]
)
def test_a_script_or_module_finds_what_python_would_give_it(tmp_path, target):
    write_files(tmp_path, dict.fromkeys(["folder/script.py", "folder/__main__.py"], SURROUNDINGS))
    words = *target, "--help", "--", "a b", "-m", "status"
    plain = python(*words, cwd=tmp_path, cold=True, fails=True)
    ours = run(*words, cwd=tmp_path, fails=True)
    assert (ours.returncode, ours.stdout, ours.stderr) == (3, plain.stdout, "")


def test_a_child_finds_what_python_would_give_it(tmp_path):
    write_files(tmp_path, {"script.py": SURROUNDINGS})
    plain = python("script.py", "a b", cwd=tmp_path, cold=True, fails=True)
    ours = run(sys.executable, "script.py", "a b", cwd=tmp_path, fails=True)
    assert (ours.returncode, ours.stdout, ours.stderr) == (3, plain.stdout, "")


def test_every_way_to_start_a_process_is_covered(tmp_path):
    script = """
        import multiprocessing, os, runpy, subprocess, sys

        if __name__ == "__main__":
            subprocess.run([sys.executable, "who.py"], check=True)
            subprocess.run(["sh", "-c", 'PYTHONPATH=more:$PYTHONPATH "$0" who.py', sys.executable])
            subprocess.run([sys.executable, "-m", "mega_adapt", "run", sys.executable, "who.py"])
            del os.environ["PYTHONPATH"]  # multiprocessing does not depend on it
            for method in "fork", "spawn", "forkserver":
                context = multiprocessing.get_context(method)
                worker = context.Process(target=runpy.run_path, args=("who.py",))
                worker.start()
                worker.join()
    """
    write_files(tmp_path, {"script.py": script, "who.py": WHO_AM_I})
    result = run("script.py", cwd=tmp_path)
    assert result.stdout.splitlines() == ["False True"] * 3 + ["True True"] * 3
    assert result.stderr == ""


def test_torchrun_starts_patched_ranks(tmp_path):
    write_files(tmp_path, {"who.py": WHO_AM_I})
    assert run("torchrun", *TORCHRUN[2:], 1, "who.py", cwd=tmp_path).stdout == "False True\n"


def test_the_cpu_feature_is_in_place_before_a_child_uses_torch(tmp_path):
    write_files(tmp_path, {"torch.py": ""})
    words = sys.executable, "-c", "import torch"
    assert run(*words, cwd=tmp_path).stderr == ""
    assert "the feature 'cpu'" in run(*words, cwd=tmp_path, MEGA_ADAPT_CPU="1", fails=True).stderr


def test_an_installed_command_and_a_shell_script_are_patched(tmp_path):
    write_files(tmp_path, {"who.py": WHO_AM_I, "bin/train/__init__.py": ""})
    executable(tmp_path / "train.sh", f'#!/bin/sh\n"{sys.executable}" "$@"\n')
    (tmp_path / "train").symlink_to("bin/train")  # a folder, as `megatron` is in Megatron-LM
    (tmp_path / "path").mkdir()
    executable(tmp_path / "path" / "train", f"#!{sys.executable}\nimport who\n")
    for words in ["train"], ["train.sh", "who.py"], ["--", "./train.sh", "who.py"]:
        result = run(*words, cwd=tmp_path, path=[tmp_path], PATH=str(tmp_path / "path"))
        assert result.stdout == "False True\n"


def test_a_command_beside_python_is_found_in_an_environment_that_is_not_activated(tmp_path):
    assert run(Path(sys.executable).name, "-c", "print(1)", PATH=str(tmp_path)).stdout == "1\n"


@pytest.mark.parametrize("name", ["TERM", "PIPE"])
def test_a_command_ends_by_the_signal_that_it_gets(name):
    result = run("sh", "-c", f"kill -{name} $$", fails=True)
    assert result.returncode == -signal.Signals[f"SIG{name}"]


def test_a_child_without_megatron_loads_and_prints_nothing(tmp_path):
    code = "import importlib.util as u, sys; u.find_spec('megatron'); print(sorted(sys.modules))"
    ours = run(sys.executable, "-c", code)
    assert (ours.stdout, ours.stderr) == (python("-c", code, cold=True).stdout, "")


def test_a_package_is_imported_once_as_it_is_and_after_our_hooks(tmp_path):
    script = """
        import importlib.util, pkgutil, sys
        assert importlib.util.find_spec("slime").loader.get_source("slime").startswith("print")
        assert pkgutil.get_data("slime", "data") == b"text"
        import slime.part
        print(slime.__file__, slime.__path__, slime.__spec__.origin, slime.part.__name__)
    """
    package = {"slime/__init__.py": "print('once')", "slime/part.py": "", "slime/data": "text"}
    write_files(tmp_path, {"script.py": script, "who.py": WHO_AM_I, **package})
    plain = python("script.py", cwd=tmp_path, cold=True).stdout
    assert run(sys.executable, "script.py", cwd=tmp_path).stdout == plain
    # Only our hook on `megatron` itself can find out that this one is empty.
    write_files(tmp_path, {"megatron/__init__.py": ""})
    assert "PatchError" in run(sys.executable, "who.py", cwd=tmp_path, fails=True).stderr


def test_the_users_own_sitecustomize_still_runs(tmp_path):
    theirs = {"site/sitecustomize.py": "print('theirs'); import megatron", "who.py": WHO_AM_I}
    write_files(tmp_path, theirs)
    code = "import sitecustomize, sys; print(sitecustomize.__file__, 'mega_adapt' in sys.modules)"
    result = run(sys.executable, "-c", code, path=[tmp_path / "site"])
    assert result.stdout.splitlines()[-2:] == ["theirs", f"{tmp_path}/site/sitecustomize.py True"]


def test_another_python_without_us_works_and_says_that_it_is_unpatched(tmp_path):
    venv.create(tmp_path / "other", symlinks=True)
    (packages,) = tmp_path.glob("other/lib/python*/site-packages")
    write_files(packages, {"megatron/core.py": "", "verl.py": "", "sitecustomize.py": "print(1)"})
    other = tmp_path / "other" / "bin" / "python"
    is_hidden = Path(os.__file__).with_name("sitecustomize.py").exists()  # by Debian's own
    # With the checkout on PYTHONPATH it lacks wrapt, and without that mega_adapt itself.
    for options in {}, {"PYTHONPATH": ""}:
        result = run(other, "-P", "-c", "import megatron.core, verl; print(2)", **options)
        assert result.stdout == ("2\n" if is_hidden else "1\n2\n")
        (warning,) = result.stderr.splitlines()
        assert f"cannot be imported by {other}" in warning
        assert "runs megatron unpatched" in warning
    assert run(other, "-c", "").stderr == ""


def test_children_wait_for_every_package_that_has_a_patch():
    ours = [record for record in PROCESS.records if record.feature.name not in ("user", "cpu")]
    packages = {home.partition(".")[0] for record in ours for home in record.patch.homes}
    assert packages <= set(sitecustomize.PACKAGES)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "name something to run"),
        (["nowhere.py"], "no file nowhere.py, and no command"),
        (["-m"], "needs the name of a module"),
        (["-m", "nowhere.at_all"], "no module nowhere.at_all"),
        (["-u", "script.py"], "before -m mega_adapt"),
        (["train.sh"], "cannot start train.sh: Permission denied"),
    ],
)
def test_a_mistake_is_named(tmp_path, words, message):
    write_files(tmp_path, {"train.sh": "#!/bin/sh"})
    result = run(*words, cwd=tmp_path, fails=True)
    assert message in result.stderr
    assert "Traceback" not in result.stderr
