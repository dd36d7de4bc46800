"""What a job got from us, which rank 0 prints after its first steps."""

import collections
import contextlib
import json
import sys
import textwrap
from collections.abc import Callable
from datetime import timedelta
from typing import Any

from .process import PROCESS
from .record import STOCK_USED, Record
from .release import installed_stack
from .report import WIDTH

_INDENT = 16
_MOST_CAUSES = 8
_PATIENCE = timedelta(seconds=10)


def tell(text: str, indent: int = 2) -> None:
    lines = (textwrap.fill(s, WIDTH, subsequent_indent=" " * indent) for s in text.splitlines())
    print(*lines, sep="\n", file=sys.stderr, flush=True)


def print_summary(steps: int, remedy_for: Callable[[str], str]) -> None:
    """Every rank calls it."""
    if (findings := _of_both_ends(_findings())) is None:
        return
    ran = dict.fromkeys(name for each in findings for name in each["ran"])
    ranks = " on the first and the last rank" if len(findings) > 1 else ""
    lines = [("ran", ", ".join(ran) or "nothing of ours")]
    calls, missed = collections.Counter[str](), collections.Counter[tuple[str, ...]]()
    for each in findings:
        for feature, what, reason, count in each["tally"]:
            calls[what] += count * (not reason or reason.startswith(":"))  # or it is a remark
            missed[feature, what, reason] += count * bool(reason)
    for (feature, what, reason), count in (+missed).most_common(_MOST_CAUSES):
        cause, total = what + reason if reason.startswith(":") else reason, max(calls[what], count)
        line = f"In {_share(count, total)} of {total} calls, {cause}."
        remedy = remedy_for(cause)
        lines.append((feature, f"{line} To bring ours back, {remedy}." if remedy else line))
    if (more := len(+missed) - _MOST_CAUSES) > 0:
        lines.append(("", f"mega_adapt.status() has {more} more causes."))
    swapping = [feature for feature in PROCESS.features if feature.swaps]
    lines += [(each.name, f"{each.aside}.") for each in swapping if each.on and each.aside]
    if off := [each.name for each in swapping if not each.on]:
        lines.append(
            ("off", f"{', '.join(off)}. To bring one back, take it out of MEGA_ADAPT_DISABLE.")
        )
    # On a line of its own, after a trainer's progress bar.
    tell(f"\nmega_adapt after {steps} steps{ranks}, {installed_stack()}:")
    tell("\n".join(f"  {name:{_INDENT - 2}}{line}" for name, line in lines), _INDENT)


def _share(missed: int, calls: int) -> str:
    if missed >= calls:
        return "all"
    return f"{min(max(missed / calls, 0.01), 0.99):.0%}"


def _findings() -> dict[str, list[Any]]:
    records = [each for each in PROCESS.records if each.feature.swaps or each.feature.is_in_summary]
    tally = [
        (record.feature.name, *_in_words(record, kind, reason), count)
        for record in records
        for (kind, reason), count in record.tally.items()
    ]
    return {"ran": [record.feature.name for record in records if record.ran], "tally": tally}


def _in_words(record: Record, kind: str, reason: str | None) -> tuple[str, str]:
    """What is counted, and the reason. One that cost us the whole call begins with a colon."""
    if kind:
        return kind, f": {reason}" if reason else ""
    return f"stock's {record.patch.name} runs", (reason or "").removeprefix(STOCK_USED)


def _of_both_ends(mine: Any) -> list[Any] | None:
    """Only the last stage has a loss. A late rank is left out, so nothing here can hang a job."""
    import torch.distributed as dist

    from .store import is_shared, job_store

    if not is_shared():
        return None if dist.is_initialized() and dist.get_rank() else [mine]
    store, rank, key = job_store(), dist.get_rank(), "mega_adapt/summary"
    if rank == dist.get_world_size() - 1:
        store.set(key, json.dumps(mine))
    with contextlib.suppress(RuntimeError):
        if rank == 0:
            store.wait([key], _PATIENCE)
            last = json.loads(store.get(key))
            store.delete_key(key)  # the store outlives a restart
            return [mine, last]
    return None if rank else [mine]
