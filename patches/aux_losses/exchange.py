"""Every rank learns what all of them recorded, so that all enter the same collectives."""

import functools
import json
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from ...ops._packed import gather_texts
from . import architecture, process_groups, tracker
from .architecture import BY_HAND, Architecture
from .process_groups import UNKNOWN, Grid, GroupId


@dataclass
class Loss:
    shape: tuple[int, ...]  # the longest on any rank
    summed_over: set[GroupId] = field(default_factory=set)
    averaged_over: set[GroupId] = field(default_factory=set)
    # For each stage that has the loss: whether it is averaged over data-parallel ranks there.
    over_dp: dict[int, bool] = field(default_factory=dict)


@dataclass
class Agreement:
    losses: dict[str, Loss]  # those that some rank has, and some rank asks for
    models: list[Architecture]  # those whose routers ran since the last agreement
    by_hand: bool


def agree(
    entries: tracker.Entries, names: Iterable[str] | None, grid: Grid, why_stock: str | None
) -> Agreement | str:
    """`names` are those that this rank asks for; None is all. A text says why stock must reduce."""
    news = architecture.take_news()
    if not grid.reaching_all:
        if why_stock:
            return why_stock
        return Agreement({}, [news] if isinstance(news, Architecture) else [], news is BY_HAND)
    mine = {
        "stage": grid.stage,
        "asks": None if names is None else list(names),
        "has": {name: _describe(entry) for name, entry in entries.items() if "values" in entry},
        "model": news,
        "why_stock": why_stock,
    }
    texts = [json.dumps(mine, default=int)]  # a config may hold numpy's integers
    # All ranks arrive, whatever they recorded: stock needs each rank of the model to report too.
    for group in grid.reaching_all:
        texts = "\n".join(gather_texts("\n".join(texts), group)).split("\n")
    return _read(tuple(texts))


def _describe(entry: tracker.Entry) -> list[Any]:
    ids = [process_groups.identify(entry.get(kind)) for kind in ("reduce_group", "avg_group")]
    if UNKNOWN in ids and not entry["values"].any():  # left over from groups since destroyed
        ids = [None, None]
    return [entry["values"].shape, *ids, tracker.averages_over_dp(entry)]


@functools.lru_cache(maxsize=1)  # one step is like the last
def _read(texts: tuple[str, ...]) -> Agreement | str:
    """Every rank reads the same texts, so every rank raises or none does."""
    ranks = [json.loads(text) for text in texts]
    if any(list(UNKNOWN) in entry for rank in ranks for entry in rank["has"].values()):
        return process_groups.CANNOT_TELL
    for reason in filter(None, (rank["why_stock"] for rank in ranks)):
        return f"on some rank, {reason}"
    names = dict.fromkeys(name for rank in ranks for name in rank["has"])
    if all(rank["asks"] is not None for rank in ranks):
        asked = {name for rank in ranks for name in rank["asks"]}
        names = dict.fromkeys(name for name in names if name in asked)
    models: list[Architecture] = []
    for rank in ranks:
        if isinstance(rank["model"], list) and Architecture(*rank["model"]) not in models:
            models.append(Architecture(*rank["model"]))
    by_hand = any(rank["model"] == BY_HAND for rank in ranks)
    return Agreement({name: _merge(name, ranks) for name in names}, models, by_hand)


def _merge(name: str, ranks: list[dict[str, Any]]) -> Loss:
    shapes = {tuple(rank["has"][name][0]) for rank in ranks if name in rank["has"]}
    if len({(len(shape), shape[1:]) for shape in shapes}) > 1:
        raise ValueError(
            f"The values of {name!r} have the shapes {sorted(shapes)} on different ranks. "
            "Only their number of layers may differ."
        )
    loss = Loss(max(shapes))
    ways: dict[int, set[tuple[int, ...]]] = defaultdict(set)
    for rank in ranks:
        stage = rank["stage"]
        _, summed, averaged, over_dp = rank["has"].get(name, (None,) * 4)
        ways[stage].add(tuple(group[0] if group else 1 for group in (summed, averaged)))
        if summed:
            loss.summed_over.add(tuple(summed))
        if averaged:
            loss.averaged_over.add(tuple(averaged))
        if over_dp is not None:  # True is also the default of an entry that was never recorded
            loss.over_dp[stage] = over_dp and loss.over_dp.get(stage, True)
    for stage, sizes in ways.items():
        _require_one_way(name, stage, sizes)
    return loss


def _require_one_way(name: str, stage: int, sizes: set[tuple[int, ...]]) -> None:
    """A silent rank can follow its peers into one group. It cannot guess a second one."""
    named = sizes - {(1, 1)}
    if len(sizes) > 1 and (len(named) > 1 or any(min(pair) > 1 for pair in named)):
        raise ValueError(
            f"The ranks of pipeline stage {stage} disagree on how to reduce {name!r}: the sizes of "
            f"their (reduce_group, avg_group) are {sorted(sizes)}. Record it on all of them with "
            "the same kinds of group, as zero where there is nothing to add."
        )
