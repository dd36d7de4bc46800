"""Runs Python in a new process, for what can happen only once in each."""

import os
import subprocess
import sys
import textwrap

from tests_extend.machine import ON_GPU, ROOT

# The settings under which real Megatron runs on this machine.
HERE = {} if ON_GPU else {"MEGA_ADAPT_CPU": "1"}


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


def write_files(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(textwrap.dedent(text))
