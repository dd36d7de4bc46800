"""Runs Python in a new process, for what can happen only once in each."""

import os
import subprocess
import sys
import textwrap

from tests_extend.machine import ON_GPU, ROOT

# The settings under which real Megatron runs on this machine.
HERE = {} if ON_GPU else {"MEGA_ADAPT_CPU": "1"}
TORCHRUN = (
    *("-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"),
    "--nproc-per-node",
)


def python(*arguments, path=(), cwd=None, fails=False, **variables):
    """Returns the finished process, having checked how it ended."""
    inherited = {k: v for k, v in os.environ.items() if not k.startswith("MEGA_ADAPT_")}
    folders = [*map(str, path), str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])]
    result = subprocess.run(
        [sys.executable, *map(str, arguments)],
        env={**inherited, "PYTHONPATH": os.pathsep.join(folders), **variables},
        cwd=cwd,
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert bool(result.returncode) == fails, f"{result.stdout}\n{result.stderr}"
    return result


def run_code(code, **options):
    return python("-c", textwrap.dedent(code), **options)


def under_torchrun(tmp_path, ranks, script, *flags, **settings):
    """The finished job, and the features that ran on each rank."""
    # Each rank saves what ran in a file of its own: their prints would interleave on one pipe.
    (tmp_path / "ranks.py").write_text(
        "import os, pathlib, runpy, sys\n"
        "from tests_extend.sharing import share_a_gpu\n"
        "share_a_gpu()\n"
        f"runpy.run_path({str(script)!r}, run_name='__main__')\n"
        "ran = {row.feature for row in sys.modules['mega_adapt'].status() if row.ran} - {'cpu'}\n"
        "pathlib.Path(__file__).with_name(os.environ['RANK']).write_text(' '.join(sorted(ran)))\n"
    )
    command = "-m", "mega_adapt", "run", tmp_path / "ranks.py", *flags
    result = python(*TORCHRUN, ranks, *command, **HERE, **settings)
    return result, [(tmp_path / str(rank)).read_text() for rank in range(ranks)]


def write_files(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(textwrap.dedent(text))
