"""Reduces within each stage, then sums the stages: one all-reduce per process group.

Stock sums the stages first. A stage that recorded nothing knows no groups, so it then holds one
tensor-parallel rank's share.
"""

from collections.abc import Mapping

import torch

from ...ops._packed import sum_in_place
from . import slots, tracker
from .exchange import Loss
from .process_groups import Grid, GroupId


def make_room(entries: tracker.Entries, losses: Mapping[str, Loss]) -> None:
    """Gives this rank an entry of the agreed length for every loss."""
    for name, loss in losses.items():
        if "values" not in entries.get(name, ()):
            device = "cuda" if torch.cuda.is_available() else "cpu"
            entries[name] = tracker.new_entry(slots.zeros(loss.shape, device))
        elif entries[name]["values"].shape != loss.shape:
            slots.lengthen(entries[name], name, loss.shape[0])
        slots.collect_outgrown(entries[name]["values"])


def reduce(entries: tracker.Entries, losses: Mapping[str, Loss], grid: Grid) -> None:
    """All ranks of a group arrive, since each picks its all-reduces from the agreed `losses`."""
    pp, dp, stage, _, mine = grid
    # For each group and loss: how many times it is summed there. 0 is an average alone.
    sums: dict[GroupId, dict[str, int]] = {}
    for name, loss in losses.items():
        averages = (*loss.averaged_over, dp if loss.over_dp.get(stage) else None)
        for times, identities in (0, averages), (1, (*loss.summed_over, pp)):
            for identity in identities:
                if identity is not None and identity in mine:
                    in_group = sums.setdefault(identity, {})
                    in_group[name] = in_group.get(name, 0) + times
    # The same order on every rank, or two groups that overlap would wait for each other.
    for identity in sorted(sums, key=lambda identity: (identity == pp, identity == dp, identity)):
        values = [entries[name]["values"] for name in sums[identity]]
        # Once the ranks hold the same value, another sum multiplies it and an average keeps it.
        factors = [identity[0] ** (times - 1) for times in sums[identity].values()]
        sum_in_place(values, factors, mine[identity])
