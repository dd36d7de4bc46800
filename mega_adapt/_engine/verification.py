"""The `verify` setting: which calls are compared with stock, and what the comparisons found."""

import logging

from . import settings
from .patch import PatchError
from .record import Record


def is_due(record: Record, subject: object) -> bool:
    """Counts a call, and says whether to compare it.

    Stock's collectives need all ranks that share `subject`, so each subject has its own count.
    """
    import torch

    if torch.compiler.is_compiling():
        record.note("not verified under torch.compile")
        return False
    findings = record.findings
    calls = findings.calls.get(subject, 0)
    if calls >= settings.current.verify:
        _tell(record)
        return False
    if torch.cuda.is_available() and torch.cuda.is_current_stream_capturing():
        record.note("not verified inside a CUDA graph")
        return False
    findings.calls[subject] = calls + 1
    return True


def judge(record: Record, what: str, difference: float, tolerance: float) -> None:
    """Records a relative difference, and stops the run if it is too large."""
    largest = record.findings.largest
    largest[what] = max(largest.get(what, 0.0), difference)
    if difference > tolerance:
        feature, name = record.feature.name, record.patch.name
        raise PatchError(
            f"mega_adapt's verify stopped the run: the {what} of {name} differ from stock's by "
            f"{difference:.2g}, and the tolerance is {tolerance:.2g}. To train without that "
            f"feature, set MEGA_ADAPT_DISABLE={feature}."
        )


def corrected(record: Record, fault: str) -> None:
    if fault not in record.findings.corrections:
        record.findings.corrections.append(fault)


def _tell(record: Record) -> None:
    import torch.distributed as dist

    findings = record.findings
    if findings.told or not findings.largest:
        return
    findings.told = True
    # Only the last stage has a loss.
    if not dist.is_initialized() or dist.get_rank() in (0, dist.get_world_size() - 1):
        logging.getLogger("mega_adapt").warning(
            "mega_adapt verified %s: %s", record.patch.name, findings.summary()
        )
