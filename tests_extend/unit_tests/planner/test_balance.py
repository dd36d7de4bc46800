import itertools
import random

import pytest
from mega_adapt.planner import splits
from mega_adapt.planner.balance import best_split
from mega_adapt.planner.costs import Costs
from mega_adapt.planner.schedule import step_time


def every_split(layers, places):
    for cuts in itertools.combinations_with_replacement(range(layers + 1), places - 1):
        yield [end - start for start, end in itertools.pairwise([0, *cuts, layers])]


def aims(counts, costs, ranks):
    """The slowest rank; peak memory, or with several chunks their unevenness; memory in all."""
    remaining = iter(costs.layers)
    held = [list(itertools.islice(remaining, count)) for count in counts]
    loads = [sum(chunk) for chunk in held]
    loads[-1] += costs.head
    memory = [sum(map(bool, chunk)) * (len(held) - place) for place, chunk in enumerate(held)]
    second = max(memory) if len(counts) == ranks else sum(load**2 for load in loads)
    return max(sum(loads[rank::ranks]) for rank in range(ranks)), second, sum(memory)


@pytest.mark.parametrize(
    ("kinds", "pipelines", "exact_aims"),
    [
        ((0, 10, 17), [(1, 1), (2, 1), (3, 1), (4, 1), (5, 1)], 3),
        ((0, 10, 10), [(2, 2), (2, 3), (3, 2)], 3),
        ((0, 10, 17, 23), [(2, 2), (2, 3), (3, 2)], 1),
    ],
    ids=["one chunk", "chunks of equal layers", "chunks of mixed layers"],
)
def test_the_planner_equals_brute_force(kinds, pipelines, exact_aims):
    draw = random.Random(0)
    for _ in range(150):
        ranks, chunks = draw.choice(pipelines)
        layers = draw.choices(kinds, k=draw.randint(1, 9))
        costs = Costs(layers, draw.choice([0, 4, 10, 20, 31, 75]))
        split = best_split(costs, ranks, chunks)
        assert splits.fault(split, len(layers), ranks) is None
        best = min(aims(each, costs, ranks) for each in every_split(len(layers), ranks * chunks))
        found = aims(splits.in_order(split), costs, ranks)
        assert found[:exact_aims] == best[:exact_aims], (costs, split)


def test_among_equals_the_early_stages_get_less():
    assert best_split(Costs([10] * 30, 0), 4, 1) == [[6], [8], [8], [8]]
    assert best_split(Costs([10] * 10, 0), 4, 1) == [[2], [2], [3], [3]]


@pytest.mark.parametrize("layers", [[100] * 128, [171, 100] * 64, [60] * 3 + [100] * 125])
def test_128_layers_on_64_chunks_beat_the_even_split(layers):
    costs = Costs(layers, 310)
    ours, even = best_split(costs, 16, 4), splits.even(128, 16, 4)
    assert splits.fault(ours, 128, 16) is None
    fair_share = (sum(layers) + 310) / 16
    assert max(map(sum, splits.loads(ours, costs))) < fair_share + max(layers)
    assert step_time(splits.loads(ours, costs), 64) < step_time(splits.loads(even, costs), 64)


def test_too_many_chunks_are_refused():
    with pytest.raises(ValueError, match="at most 256 chunks"):
        best_split(Costs([1] * 8, 1), 64, 5)


@pytest.mark.parametrize(("ranks", "chunks", "microbatches"), [(1, 1, 3), (4, 1, 2), (4, 3, 8)])
def test_an_even_pipeline_has_the_known_bubble(ranks, chunks, microbatches):
    expected = 3 * (microbatches * chunks + ranks - 1)
    assert step_time([[3] * chunks] * ranks, microbatches) == pytest.approx(expected)


def test_a_slow_last_stage_sets_the_pace():
    assert step_time([[3], [3], [9]], 5) == pytest.approx(3 + 3 + 5 * 9)
