"""A split has a row per pipeline rank and a column per virtual chunk.

Layers are numbered chunk by chunk: through every rank's first chunk, then every rank's second.
"""

import itertools
from collections.abc import Sequence

from .costs import Costs

Split = list[list[int]]


def in_order(split: Split) -> list[int]:
    """Each chunk's number of layers, in the order that a microbatch meets them."""
    return [count for column in zip(*split, strict=True) for count in column]


def by_rank(chunks: Sequence[int], ranks: int) -> Split:
    return [list(chunks[rank::ranks]) for rank in range(ranks)]


def offsets(split: Split) -> Split:
    """The number of layers before each chunk."""
    return by_rank([0, *itertools.accumulate(in_order(split))][:-1], len(split))


def even(layers: int, ranks: int, chunks: int) -> Split:
    """Layers that are left over go to the first chunks, away from the head."""
    each, left_over = divmod(layers, ranks * chunks)
    return by_rank([each + (index < left_over) for index in range(ranks * chunks)], ranks)


def loads(split: Split, costs: Costs) -> Split:
    """Each chunk's cost."""
    edges = itertools.pairwise([0, *itertools.accumulate(in_order(split))])
    chunks = [sum(costs.layers[start:end]) for start, end in edges]
    chunks[-1] += costs.head
    return by_rank(chunks, len(split))


def written(split: Split) -> str:
    """As it is typed, flat where each rank has one chunk."""
    flat = all(len(row) == 1 for row in split)
    return str([row[0] for row in split] if flat else split).replace(" ", "")


def fault(split: Split, layers: int, ranks: int) -> str | None:
    """Why the split does not fit this model and pipeline, if it does not."""
    if len(split) != ranks:
        return f"it has {len(split)} rows for {ranks} pipeline ranks"
    if len(lengths := {len(row) for row in split}) > 1 or 0 in lengths:
        listed = " and ".join(map(str, sorted(lengths)))
        return f"its rows have {listed} chunks, and need the same number, 1 or more"
    if (total := sum(map(sum, split))) != layers:
        return f"it adds up to {total} layers, and the model has {layers}"
    if ranks == 1 and len(split[0]) > 1:
        return f"its {len(split[0])} virtual chunks need more than one pipeline rank"
    return None
