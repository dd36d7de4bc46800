"""Draws each rank's load under several splits, on one scale."""

from collections.abc import Mapping

from . import splits
from .costs import Costs
from .schedule import step_time
from .splits import Split

_WIDTH = 48


def comparison(named: Mapping[str, Split], costs: Costs, tokens: float, microbatches: int) -> str:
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
        for rank, load in enumerate(map(sum, loads[name])):
            layers = load - costs.head * (rank == len(split) - 1)
            bar = ("#" * round(layers / longest * _WIDTH)).ljust(
                round(load / longest * _WIDTH), "H"
            )
            label = labels[rank].ljust(max(map(len, labels)))
            lines.append(f"  rank {rank:<3} {label}  {bar:{_WIDTH}} {load * to_ms:8,.1f} ms")
        lines.append("")
    lines.append("Bars are one microbatch, forward and backward: # layers, H head, loss and MTP.")
    lines.append(
        f"A step is {microbatches} microbatches on H100s, without communication or optimizer."
    )
    return "\n".join(lines)
