"""`python -m mega_adapt` and its commands: `run COMMAND`, `status` and `plan FLAGS`."""

import argparse
import importlib
import logging
import sys
import warnings

from . import PatchError
from ._engine import fingerprint, lookup, report
from ._engine.process import PROCESS
from ._workers import command
from .patches.pipeline_layers import plan


def _status(every_row: bool) -> None:
    # Megatron's notices about its optional packages would bury the answer.
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    in_frameworks = [record for record in PROCESS.records if record.patch.fingerprints]
    for record in PROCESS.records:
        for home in () if record in in_frameworks else record.patch.homes:
            is_awaited = record.enabled and record.home is None
            if is_awaited and lookup.project(home) != "megatron.bridge" and lookup.find_spec(home):
                try:
                    importlib.import_module(home)
                except ImportError:
                    # megatron.training needs packages that a user of the core alone may lack.
                    if not record.patch.optional:
                        raise
    for record in in_frameworks:  # their source tells enough, and importing one changes much else
        if lookup.find_spec(home := record.patch.homes[0]):
            record.is_asked_about = True
            record.left_alone = fingerprint.mismatch(record.patch, home)
    if not lookup.find_spec("megatron.core"):
        sys.exit("Megatron cannot be found. Install megatron-core, or add it to PYTHONPATH.")
    print(report.status().table() if every_row else report.status())


def _main() -> None:
    parser = argparse.ArgumentParser(prog="python -m mega_adapt")
    commands = parser.add_subparsers(dest="command", required=True)
    run = commands.add_parser(
        "run",
        usage=command.USAGE,
        help="run a script, module or command, and patch every Python process that it starts",
    )
    status = commands.add_parser("status", help="show what applies to this install")
    status.add_argument("--all", action="store_true", help="show a row for each patch")
    commands.add_parser("plan", help="find the best pipeline split for Megatron's size flags")
    name, words = sys.argv[1:2], sys.argv[2:]
    if name == ["plan"]:
        return plan.main(words)
    if name == ["run"] and words[:1] not in (["-h"], ["--help"]):
        words = words[1:] if words[:1] == ["--"] else words
        return command.run(words, run.error) if words else run.error("name something to run")
    options = parser.parse_args()
    try:
        _status(options.all)
    except PatchError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    _main()
