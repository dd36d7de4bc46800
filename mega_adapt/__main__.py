"""`python -m mega_adapt` and its commands: `run SCRIPT ARGS`, `status` and `plan FLAGS`."""

import argparse
import importlib
import logging
import multiprocessing.spawn
import runpy
import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import wrapt

from . import PatchError
from ._engine import lookup, report
from ._engine.process import PROCESS
from .patches.pipeline_layers import plan


def _run(script: str, arguments: list[str]) -> None:
    sys.argv = [script, *arguments]
    # As `python script.py` does, in place of the working directory that -m put there.
    if not sys.flags.safe_path:
        sys.path[0] = str(Path(script).resolve().parent)
    wrapt.wrap_object(multiprocessing.spawn, "get_preparation_data", _importing_us)
    runpy.run_path(script, run_name="__main__")


def _importing_us(original: Callable[[str], dict[str, Any]]) -> Callable[[str], dict[str, Any]]:
    """A spawned worker reruns the script alone. Unpickling one of our names patches it first."""
    return lambda name: {**original(name), "mega_adapt": PatchError}


def _status(every_row: bool) -> None:
    # Megatron's notices about its optional packages would bury the answer.
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    for record in PROCESS.records:
        for home in record.patch.homes:
            if record.enabled and record.home is None and lookup.find_spec(home):
                try:
                    importlib.import_module(home)
                except ImportError:
                    # megatron.training needs packages that a user of the core alone may lack.
                    if not record.patch.optional:
                        raise
    if not lookup.find_spec("megatron.core"):
        sys.exit("Megatron cannot be found. Install megatron-core, or add it to PYTHONPATH.")
    print(report.status().table() if every_row else report.status())


def _main() -> None:
    parser = argparse.ArgumentParser(prog="python -m mega_adapt")
    commands = parser.add_subparsers(dest="command", required=True)
    run = commands.add_parser("run", help="run a script as if it began with `import mega_adapt`")
    run.add_argument("script")
    run.add_argument("arguments", nargs="*", help="passed to the script as they are")
    status = commands.add_parser("status", help="show what applies to this install")
    status.add_argument("--all", action="store_true", help="show a row for each patch")
    commands.add_parser("plan", help="find the best pipeline split for Megatron's size flags")
    if sys.argv[1:2] == ["plan"]:
        return plan.main(sys.argv[2:])
    options = parser.parse_args(sys.argv[1:3])  # the rest is the script's, --help included
    if options.command == "status":
        try:
            _status(options.all)
        except PatchError as error:
            sys.exit(str(error))
    elif Path(options.script).is_file():
        _run(options.script, sys.argv[3:])
    else:
        run.error(f"there is no file {options.script}")


if __name__ == "__main__":
    _main()
