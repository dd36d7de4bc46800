"""Finds the best split. Each aim decides among the splits that tie on those before it:

1. the lightest slowest rank
2. with one chunk to a rank, the least activation memory on any rank;
   with several, the most even chunks, since uneven ones stall an interleaved step
3. the least activation memory in all: an earlier chunk holds more microbatches at once

It is exact where each rank has one chunk, or all layers cost the same. Otherwise the search ends
after a fixed number of steps, not seconds, because every rank must reach the same split.
"""

import bisect
import itertools
import math
from collections.abc import Callable

from .costs import Costs
from .schedule import step_time
from .smoothing import smoothed
from .splits import Split, by_rank, in_order, loads

MOST_CHUNKS = 256
_MOST_STEPS = 2000  # for each set of limits


def best_split(costs: Costs, ranks: int, chunks: int) -> Split:
    if ranks * chunks > MOST_CHUNKS:
        raise ValueError(
            f"auto plans at most {MOST_CHUNKS} chunks, not {ranks} ranks of {chunks}. "
            "Use fewer virtual chunks, or write the split out."
        )
    filler = _Filler(costs, ranks, chunks)
    slowest = _least(sum(costs.layers) + costs.head, filler.fill)
    if chunks == 1:
        memory = _least(len(costs.layers) * ranks, lambda most: filler.fill(slowest, memory=most))
        return by_rank(filler.fill(slowest, memory=memory), ranks)
    heaviest = _least(slowest, lambda most: filler.fill(slowest, heaviest=most))
    counts = filler.fill(slowest, heaviest=heaviest)
    return by_rank(smoothed(counts, costs, ranks, slowest), ranks)


def smoother_split(best: Split, costs: Costs, microbatches: int) -> Split | None:
    """One with a heavier slowest rank but more even chunks, if its simulated step is shorter."""
    ranks, unlimited = len(best), sum(costs.layers) + costs.head
    other = by_rank(smoothed(in_order(best), costs, ranks, unlimited), ranks)
    steps = [step_time(loads(split, costs), microbatches) for split in (other, best)]
    return other if len(best[0]) > 1 and steps[0] < 0.99 * steps[1] else None


def _least(enough: int, works: Callable[[int], object]) -> int:
    return bisect.bisect_left(range(enough), True, key=lambda limit: bool(works(limit)))


class _Filler:
    """Gives each chunk, from the last to the first, as many layers as some limits allow."""

    def __init__(self, costs: Costs, ranks: int, chunks: int) -> None:
        self._head, self._ranks, self._places = costs.head, ranks, ranks * chunks
        self._cost_before = [0, *itertools.accumulate(costs.layers)]
        self._real_before = [0, *itertools.accumulate(cost > 0 for cost in costs.layers)]
        # Only then can a chunk gain by leaving a layer to the chunks before it.
        self._backtracks = chunks > 1 and len(set(costs.layers) - {0}) > 1

    def fill(self, slowest: int, heaviest: float = math.inf, memory: float = math.inf) -> list[int]:
        """The chunks' counts, or none. The limits are on a rank, a chunk and a chunk's memory."""
        cost_before, real_before, ranks = self._cost_before, self._real_before, self._ranks
        room = [slowest] * (ranks - 1) + [slowest - self._head]
        steps = itertools.count()

        def fill_from(place: int, end: int) -> list[int] | None:
            """Deals the first `end` layers to the chunks up to `place`."""
            if place < 0:
                return None if end else []
            waiting = range(min(ranks, place + 1))
            if cost_before[end] > sum(
                min(room[rank], heaviest * ((place - rank) // ranks + 1)) for rank in waiting
            ):
                return None
            rank, in_flight = place % ranks, self._places - place
            fits = min(room[rank], max(0, heaviest - self._head * (in_flight == 1)))
            fullest = max(
                bisect.bisect_left(cost_before, cost_before[end] - fits),
                bisect.bisect_left(real_before, real_before[end] - memory / in_flight),
            )
            for start in range(fullest, end + 1):
                room[rank] -= cost_before[end] - cost_before[start]
                earlier = fill_from(place - 1, start)
                room[rank] += cost_before[end] - cost_before[start]
                if earlier is not None:
                    return [*earlier, end - start]
                if not self._backtracks or next(steps) > _MOST_STEPS:
                    break
            return None

        return (room[-1] >= 0 and fill_from(self._places - 1, len(cost_before) - 1)) or []
