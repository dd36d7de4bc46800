"""Runs Python in a new process, for what can happen only once in each."""

import atexit
import functools
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import textwrap
import threading
from pathlib import Path

from tests_extend.harness import warm_python
from tests_extend.harness.machine import ON_GPU, ROOT

# The settings under which real Megatron runs on this machine.
HERE = {} if ON_GPU else {"MEGA_ADAPT_CPU": "1"}
TORCHRUN = (
    *("-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"),
    "--nproc-per-node",
)
# torch and Triton read such variables at import, so a fork would miss them.
_READ_AT_IMPORT = "TORCH", "PYTORCH", "TRITON", "CUDA_VISIBLE", "OMP"
_MEGATRON = (
    "mega_adapt",
    "megatron.core.models.gpt",
    "megatron.core.tokenizers.text",
    "megatron.training",
)
_STARTING = threading.Lock()  # or each thread that misses the cache would start a server


def _environment(path=()):
    inherited = {k: v for k, v in os.environ.items() if not k.startswith("MEGA_ADAPT_")}
    folders = [*map(str, path), str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])]
    return {**inherited, "PYTHONPATH": os.pathsep.join(folders)}


@functools.cache
def _warm_python(settings=None):
    """The path of a command that acts as `python` does, and saves five seconds of imports.

    With `settings`, it has imported mega_adapt and Megatron under them, and saves five more.
    """
    starter, modules = (sys.executable, ()) if settings is None else (_warm_python(), _MEGATRON)
    folder = Path(tempfile.mkdtemp())
    address, command = str(folder / "socket"), folder / "python"
    one_thread = dict.fromkeys(["OMP_NUM_THREADS", "TORCHINDUCTOR_COMPILE_THREADS"], "1")
    with socket.create_server(address, family=socket.AF_UNIX) as listener:
        server = subprocess.Popen(
            [starter, warm_python.__file__, *modules],
            env={**_environment(), **one_thread, "TRITON_INTERPRET": "0", **dict(settings or ())},
            stdin=subprocess.PIPE,
            stdout=listener,
        )
    atexit.register(shutil.rmtree, folder)
    atexit.register(server.communicate)
    script = (
        f"#!{sys.executable} -IS\n"
        f"import sys; sys.path.append({str(ROOT)!r})\n"
        f"from tests_extend.harness.warm_python import client; client({address!r})\n"
    )
    # Another thread's fork would inherit a file that we have open, and Linux runs no such file.
    subprocess.run(["tee", command], input=script, stdout=subprocess.DEVNULL, text=True, check=True)
    command.chmod(0o700)
    return str(command)


def python(*arguments, path=(), cwd=None, fails=False, cold=False, hot=False, **variables):
    """Returns the finished process, having checked how it ended.

    The process, like each rank that torchrun starts in it, finds torch imported already. Pass
    `cold=True` for an interpreter that has imported nothing, and `hot=True` for one that
    may have imported mega_adapt and Megatron too.
    """
    arguments = [str(argument) for argument in arguments]
    environment = {**_environment(path), **variables}
    has_options = arguments[0].startswith("-") and arguments[0] not in ("-c", "-m")
    sets_torch = any(name.startswith(_READ_AT_IMPORT) for name in variables)
    cold = cold or has_options or sets_torch or environment.get("TRITON_INTERPRET") == "1"
    with _STARTING:
        if cold:
            command = sys.executable
        elif hot and not ON_GPU:  # there, the import may start CUDA, which a fork cannot inherit
            ours = (pair for pair in variables.items() if pair[0].startswith("MEGA_ADAPT_"))
            command = _warm_python(frozenset(ours))
        else:
            command = _warm_python()
    result = subprocess.run(
        [command, *arguments],
        env={**environment, "PYTHON_EXEC": command},  # what torchrun starts
        cwd=cwd,
        stdin=subprocess.DEVNULL,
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
        "from tests_extend.harness.sharing import share_a_gpu\n"
        "share_a_gpu()\n"
        f"runpy.run_path({str(script)!r}, run_name='__main__')\n"
        "ran = {row.feature for row in sys.modules['mega_adapt'].status() if row.ran} - {'cpu'}\n"
        "pathlib.Path(__file__).with_name(os.environ['RANK']).write_text(' '.join(sorted(ran)))\n"
    )
    command = "-m", "mega_adapt", "run", tmp_path / "ranks.py", *flags
    result = python(*TORCHRUN, ranks, *command, hot=True, **HERE, **settings)
    return result, [(tmp_path / str(rank)).read_text() for rank in range(ranks)]


def write_files(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(textwrap.dedent(text))
