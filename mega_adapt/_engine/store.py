"""Messages between ranks that need no collective, and so cannot pair up with the wrong one."""

import json
import os
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch.distributed as dist


def job_store() -> dist.Store | None:
    """The store that init_process_group made, if other ranks write to it."""
    if not dist.is_initialized() or dist.get_world_size() == 1:
        return None
    if dist.get_backend() in ("fake", "mpi"):
        return None
    return dist.distributed_c10d._get_default_store()  # torch has no public name for it


def meet(topic: str, mine: Any, ranks: Sequence[int], seconds: float) -> list[Any] | None:
    """Each rank's value, or None if one is later than that. All get the same answer."""
    if (store := job_store()) is None or len(ranks) == 1:
        return [mine]
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", 0)  # the store outlives a restart
    store = dist.PrefixStore(f"mega_adapt/{attempt}/{topic}/{ranks[0]}", store)
    store.set(str(dist.get_rank()), json.dumps(mine))
    if store.add("arrived", 1) == len(ranks):
        everyones = list(map(json.loads, store.multi_get(list(map(str, ranks)))))
        store.compare_set("answer", "", json.dumps(everyones))
    try:
        store.wait(["answer"], timedelta(seconds=seconds))
    except RuntimeError:
        store.compare_set("answer", "", "null")
    return json.loads(store.get("answer"))  # type: ignore[no-any-return]
