"""Evens out a split's chunks, one layer at a time, without making the slowest rank slower."""

import itertools
from collections.abc import Iterator

from .costs import Costs


def smoothed(counts: list[int], costs: Costs, ranks: int, slowest: int) -> list[int]:
    """Lowers the sum of the chunks' squared loads, and then moves layers to later chunks."""
    # No-op layers weigh nothing, so moving one alone would never look like a gain.
    real = [index for index, cost in enumerate(costs.layers) if cost]
    edges = [sum(index < edge for index in real) for edge in (0, *itertools.accumulate(counts))]
    before = [0, *itertools.accumulate(costs.layers[index] for index in real)]
    moved = True
    while moved:
        moved = False
        for giver in range(len(counts)):
            if edges[giver] == edges[giver + 1]:
                continue
            loads = [before[end] - before[start] for start, end in itertools.pairwise(edges)]
            loads[-1] += costs.head
            room = [slowest - sum(loads[rank::ranks]) for rank in range(ranks)]
            moves = (_moves(giver, way, edges, before, loads, room[:]) for way in (-1, 1))
            _, earlier = min(itertools.chain([(0, 0)], *moves))
            taker = giver - earlier
            for edge in range(min(giver, taker) + 1, max(giver, taker) + 1):
                edges[edge] += 1 if earlier > 0 else -1
            moved |= taker != giver
    ends = [real[edge - 1] + 1 if edge else 0 for edge in edges[:-1]]
    return [end - start for start, end in itertools.pairwise([*ends, len(costs.layers)])]


def _moves(
    giver: int, way: int, edges: list[int], before: list[int], loads: list[int], room: list[int]
) -> Iterator[tuple[int, int]]:
    """For each chunk that can take a layer: how the sum of squares grows, and how much earlier
    that chunk is. Every chunk on the way takes one layer and passes one on.
    """
    growth = arriving = 0
    for place in range(giver, len(loads) if way > 0 else -1, way):
        rank, load = place % len(room), loads[place]
        if place != giver and room[rank] >= arriving and min(room) >= 0:
            yield growth + (load + arriving) ** 2 - load**2, giver - place
        layer = edges[place + 1] - 1 if way > 0 else edges[place]
        leaving = before[layer + 1] - before[layer]
        growth += (load + arriving - leaving) ** 2 - load**2
        room[rank] -= arriving - leaving
        arriving = leaving
