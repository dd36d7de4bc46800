"""Checks that every rank runs the same set-up, since ranks that differ would hang later."""

import logging
import threading
import weakref
from typing import Any

import torch.distributed as dist

from .patch import PatchError
from .store import is_shared, job_store

_MOST_RANKS_NAMED = 8
_PATIENCE_SECONDS = 60
_ADVICE = (
    "Every rank must import mega_adapt before it initialises Megatron, "
    "and MEGA_ADAPT_DISABLE=all must be set on all ranks or on none."
)

_calls: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()  # by job


def require_agreement(mine: str) -> int:
    """Raises on every rank unless all of them pass the same text. Returns how many were asked.

    It talks through the job's store. A collective would need a device and a communicator, and
    would pair up with another collective on a rank that never imported mega_adapt.
    """
    if not is_shared():
        return 1
    rank, ranks = dist.get_rank(), range(dist.get_world_size())
    # Counted here, not in the store: that outlives a restart, with the counts of ranks that died.
    call = _calls[dist.group.WORLD] = _calls.get(dist.group.WORLD, 0) + 1
    store = dist.PrefixStore(f"mega_adapt/{call}", job_store())
    # Every rank arrives, as initialize_model_parallel makes groups with all of them. One that has
    # no mega_adapt cannot be told from a slow one, so the others warn, and raise at the timeout.
    store.set(str(rank), mine)
    warning = [f"mega_adapt is still waiting to hear from other ranks. {_ADVICE}"]
    reminder = threading.Timer(_PATIENCE_SECONDS, logging.getLogger("mega_adapt").warning, warning)
    reminder.start()
    try:
        if rank == 0:
            everyones = store.multi_get([str(other) for other in ranks])
            for other in ranks:  # or a later job in this store would be judged by these
                store.delete_key(str(other))
            store.set("verdict", _differences([text.decode() for text in everyones]))
        verdict = store.get("verdict").decode()
    except RuntimeError as error:
        silent = [other for other in ranks if not store.check([str(other)])] or [0]
        raise PatchError(
            f"mega_adapt heard nothing from {_named(silent)} before the job's timeout. " + _ADVICE
        ) from error
    finally:
        reminder.cancel()
    if verdict:
        store.set(f"told/{rank}", "")
        if rank == 0:  # it may host the store
            store.wait([f"told/{other}" for other in ranks])
        raise PatchError(
            f"mega_adapt's settings differ between ranks:\n{verdict}\n"
            "Give every rank the same MEGA_ADAPT_ variables, configure() calls and packages."
        )
    return len(ranks)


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
