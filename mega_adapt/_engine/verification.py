"""The `verify` setting: which calls are compared with stock, and what the comparisons found."""

import logging

from . import settings
from .dispatch import note
from .patch import RECORDS, Findings, PatchError


def is_due(key: str, subject: object) -> bool:
    """Counts a call, and says whether to compare it.

    Stock's collectives need all ranks that share `subject`, so each subject has its own count.
    """
    import torch

    if torch.compiler.is_compiling():
        note(key, "not verified under torch.compile")
        return False
    findings = RECORDS[key].findings
    calls = findings.calls.get(subject, 0)
    if calls >= settings.current.verify:
        _tell(key, findings)
        return False
    if torch.cuda.is_available() and torch.cuda.is_current_stream_capturing():
        note(key, "not verified inside a CUDA graph")
        return False
    findings.calls[subject] = calls + 1
    return True


def judge(key: str, what: str, difference: float, tolerance: float) -> None:
    """Records a relative difference, and stops the run if it is too large."""
    largest = RECORDS[key].findings.largest
    largest[what] = max(largest.get(what, 0.0), difference)
    if difference > tolerance:
        feature, name = RECORDS[key].feature.name, RECORDS[key].patch.name
        raise PatchError(
            f"mega_adapt's verify stopped the run: the {what} of {name} differ from stock's by "
            f"{difference:.2g}, and the tolerance is {tolerance:.2g}. To train without that "
            f"feature, set MEGA_ADAPT_DISABLE={feature}."
        )


def corrected(key: str, fault: str) -> None:
    if fault not in RECORDS[key].findings.corrections:
        RECORDS[key].findings.corrections.append(fault)


def _tell(key: str, findings: Findings) -> None:
    import torch.distributed as dist

    if findings.told or not findings.largest:
        return
    findings.told = True
    if dist.get_rank() in (0, dist.get_world_size() - 1):  # only the last stage has a loss
        logging.getLogger("mega_adapt").warning(
            "mega_adapt verified %s: %s", RECORDS[key].patch.name, findings.summary()
        )
