"""Simulates a step of Megatron's 1F1B schedule, plain or interleaved, with free communication."""

import collections
from collections.abc import Sequence

# A pass of one microbatch through one chunk: (is backward, microbatch, chunk's place in the model)
_Pass = tuple[bool, int, int]


def step_time(loads: Sequence[Sequence[float]], microbatches: int) -> float:
    """`loads` has each rank's chunks. A third of a load is forward, and the rest backward."""
    ranks, chunks = len(loads), len(loads[0])
    if chunks > 1 and microbatches % ranks:
        raise ValueError(
            f"Virtual chunks need a multiple of {ranks} microbatches, not {microbatches}."
        )
    queues = [passes(rank, ranks, chunks, microbatches) for rank in range(ranks)]
    clocks = [0.0] * ranks
    ended: dict[_Pass, float] = {}
    while any(queues):
        for rank, queue in enumerate(queues):
            while queue and (start := _ready_at(queue[0], ended, ranks * chunks)) is not None:
                backward, _, place = current = queue.popleft()
                length = loads[rank][place // ranks] * (1 + backward) / 3
                clocks[rank] = ended[current] = max(clocks[rank], start) + length
    return max(clocks)


def _ready_at(current: _Pass, ended: dict[_Pass, float], places: int) -> float | None:
    backward, microbatch, place = current
    source = place + 1 if backward else place - 1
    return ended.get((backward, microbatch, source)) if 0 <= source < places else 0.0


def passes(rank: int, ranks: int, chunks: int, microbatches: int) -> collections.deque[_Pass]:
    """Some forward passes, then one forward and one backward in turn, then the rest."""
    visits = [
        (microbatch, chunk)
        for first in range(0, microbatches, ranks)
        for chunk in range(chunks)
        for microbatch in range(first, min(first + ranks, microbatches))
    ]
    later = ranks - 1 - rank
    warm_up = later if chunks == 1 else 2 * later + (chunks - 1) * ranks
    turns = []
    for turn, (microbatch, chunk) in enumerate(visits):
        turns.append((turn, (False, microbatch, chunk * ranks + rank)))
        turns.append((turn + warm_up, (True, microbatch, (chunks - 1 - chunk) * ranks + rank)))
    return collections.deque(each for _, each in sorted(turns))
