"""Checks that every rank runs the same set-up, since ranks that differ would hang later."""

import weakref
from typing import Any

import torch.distributed as dist

from .patch import PatchError

_MOST_RANKS_NAMED = 8

_calls: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()  # by job


def require_agreement(mine: str) -> None:
    """Raises on every rank unless all of them pass the same text.

    It talks through the job's store. A collective would need a device and a communicator, and
    would pair up with another collective on a rank that never imported mega_adapt.
    """
    if not dist.is_initialized() or dist.get_world_size() == 1:
        return
    if dist.get_backend() in ("fake", "mpi"):  # neither has a store that other ranks write to
        return
    rank, ranks = dist.get_rank(), range(dist.get_world_size())
    # Counted here, not in the store: that outlives a restart, with the counts of ranks that died.
    call = _calls[dist.group.WORLD] = _calls.get(dist.group.WORLD, 0) + 1
    store = dist.PrefixStore(f"mega_adapt/{call}", dist.distributed_c10d._get_default_store())
    store.set(str(rank), mine)
    try:
        if rank == 0:
            everyones = store.multi_get([str(other) for other in ranks])
            for other in ranks:  # or a later job in this store would be judged by these
                store.delete_key(str(other))
            store.set("verdict", _differences([text.decode() for text in everyones]))
        verdict = store.get("verdict").decode()
    except RuntimeError as error:
        silent = [other for other in ranks if not store.check([str(other)])]
        raise PatchError(
            f"mega_adapt heard nothing from {_named(silent)} before the job's timeout. "
            "Every rank must import mega_adapt before it initialises Megatron."
        ) from error
    if verdict:
        store.set(f"told/{rank}", "")
        if rank == 0:  # it may host the store
            store.wait([f"told/{other}" for other in ranks])
        raise PatchError(
            f"mega_adapt's settings differ between ranks:\n{verdict}\n"
            "Give every rank the same MEGA_ADAPT_ variables, configure() calls and packages."
        )


def _differences(texts: list[str]) -> str:
    ranks_with: dict[str, list[int]] = {}
    for rank, text in enumerate(texts):
        ranks_with.setdefault(text, []).append(rank)
    if len(ranks_with) == 1:
        return ""
    return "\n".join(f"  {_named(ranks)}: {text}" for text, ranks in ranks_with.items())


def _named(ranks: list[int]) -> str:
    more = len(ranks) - _MOST_RANKS_NAMED
    listed = ", ".join(map(str, ranks[:_MOST_RANKS_NAMED]))
    return f"rank {listed}" + (f" and {more} more" if more > 0 else "")
