"""Draws each rank's load under several splits, on one scale."""

from collections.abc import Callable, Mapping

from . import splits
from .costs import Costs
from .memory import CARD_BYTES
from .schedule import step_time
from .splits import Split

_WIDTH = 48


def comparison(
    named: Mapping[str, Split],
    costs: Costs,
    tokens: float,
    microbatches: int,
    peaks: Callable[[Split], list[float]],
) -> str:
    """`tokens` is one GPU's share of a microbatch. Speeds are relative to the first split."""
    loads = {name: splits.loads(split, costs) for name, split in named.items()}
    steps = {name: step_time(each, microbatches) for name, each in loads.items()}
    longest = max(sum(row) for each in loads.values() for row in each)
    to_ms, first = tokens / 1e9, next(iter(named))
    lines = []
    for name, split in named.items():
        gain = "" if name == first else f", {steps[first] / steps[name]:.2f} x as fast"
        lines.append(f"{name}: predicted step {steps[name] * to_ms:,.1f} ms{gain}")
        labels = ["+".join(map(str, row)) for row in split]
        for rank, (load, peak) in enumerate(zip(map(sum, loads[name]), peaks(split), strict=True)):
            layers = load - costs.head * (rank == len(split) - 1)
            bar = ("#" * round(layers / longest * _WIDTH)).ljust(
                round(load / longest * _WIDTH), "H"
            )
            label = labels[rank].ljust(max(map(len, labels)))
            figures = f"{load * to_ms:8,.1f} ms {peak / 2**30:6,.1f} GiB"
            full = "  does not fit" if peak > CARD_BYTES else ""
            lines.append(f"  rank {rank:<3} {label}  {bar:{_WIDTH}} {figures}{full}")
        lines.append("")
    lines.append("Bars are one microbatch, forward and backward: # layers, H head, loss and MTP.")
    lines.append(
        f"A step is {microbatches} microbatches on H100s, without communication or optimizer."
    )
    lines.append(
        f"Memory is each GPU's peak, of the {CARD_BYTES / 2**30:.0f} GiB that an H100 offers."
    )
    return "\n".join(lines)
