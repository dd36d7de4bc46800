"""`python -m mega_adapt run`: starts a script, module or program, and patches all below it."""

import multiprocessing.spawn
import os
import runpy
import shutil
import signal
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

import wrapt

from .._engine import PatchError, lookup

USAGE = "python -m mega_adapt run (SCRIPT | -m MODULE | COMMAND) [ARGS ...]"
_SITE = str(Path(__file__).with_name("site"))

Refuse = Callable[[str], NoReturn]


def run(words: list[str], refuse: Refuse) -> None:
    """`words` is what would follow `python`, or else a program with its arguments."""
    first, *arguments = words
    _patch_children()
    if first == "-m":
        _run_module(arguments, refuse)
    elif first.startswith("-"):
        refuse(f"{first} is no option of run. Put Python's own options before -m mega_adapt")
    elif Path(first).is_file() and not _is_program(Path(first)):
        _run_script(first, arguments)
    else:
        _become_program(first, arguments, refuse)


def _patch_children() -> None:
    folders = os.environ["PYTHONPATH"].split(os.pathsep) if os.environ.get("PYTHONPATH") else []
    os.environ["PYTHONPATH"] = os.pathsep.join([_SITE, *(f for f in folders if f != _SITE)])
    wrapt.wrap_object(multiprocessing.spawn, "get_preparation_data", _importing_us)


def _importing_us(original: Callable[[str], dict[str, Any]]) -> Callable[[str], dict[str, Any]]:
    """A spawned worker that unpickles one of our names is patched, whatever its PYTHONPATH."""
    return lambda name: {**original(name), "mega_adapt": PatchError}


def _is_program(file: Path) -> bool:
    """Whether it is a binary, or a script in another language."""
    with file.open("rb") as stream:
        start = stream.readline(256)
    foreign = start.startswith(b"#!") and b"python" not in start and file.suffix != ".py"
    return foreign or start.startswith(b"\x7fELF")


def _run_script(script: str, arguments: list[str]) -> None:
    sys.argv = [script, *arguments]
    # As `python script.py` does, in place of the working directory that -m put there.
    if not sys.flags.safe_path:
        sys.path[0] = str(Path(script).resolve().parent)
    runpy.run_path(script, run_name="__main__")


def _run_module(words: list[str], refuse: Refuse) -> None:
    package = lookup.package_of(words[0]) if words else ""
    if not package or not lookup.find_spec(package):
        refuse(f"there is no module {words[0]}" if words else "-m needs the name of a module")
    sys.argv = ["-m", *words[1:]]  # as Python has it until the module is found
    runpy.run_module(words[0], run_name="__main__", alter_sys=True)


def _become_program(name: str, arguments: list[str], refuse: Refuse) -> NoReturn:
    """It takes over this process, so that signals and the exit code are its own."""
    # A virtual environment has its commands beside its Python, whether or not it is activated.
    folders = os.pathsep.join([*os.get_exec_path(), os.path.dirname(sys.executable)])
    program = name if Path(name).is_file() else shutil.which(name, path=folders)
    if program is None:
        refuse(f"there is no file {name}, and no command of that name")
    for ignored_by_python in signal.SIGPIPE, signal.SIGXFSZ:
        signal.signal(ignored_by_python, signal.SIG_DFL)
    try:
        os.execv(program, [program, *arguments])
    except OSError as error:
        refuse(f"cannot start {program}: {error.strerror}")
