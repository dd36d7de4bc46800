"""Messages between ranks that need no collective, and so cannot pair up with the wrong one."""

import json
import os
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch.distributed as dist


def job_store() -> dist.Store:
    """The store that init_process_group made, which torch offers under a private name alone."""
    return dist.distributed_c10d._get_default_store()


def is_shared() -> bool:
    """Whether there are other ranks that write to it."""
    is_alone = not dist.is_initialized() or dist.get_world_size() == 1
    return not is_alone and dist.get_backend() not in ("fake", "mpi")


def meet(topic: str, mine: Any, ranks: Sequence[int], seconds: float) -> list[Any] | None:
    """Each rank's value, or None if one is later than that. All get the same answer."""
    if not is_shared() or len(ranks) == 1:
        return [mine]
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", 0)  # the store outlives a restart
    store = dist.PrefixStore(f"mega_adapt/{attempt}/{topic}/{ranks[0]}", job_store())
    store.set(str(dist.get_rank()), json.dumps(mine))
    if store.add("arrived", 1) == len(ranks):
        everyones = list(map(json.loads, store.multi_get(list(map(str, ranks)))))
        store.compare_set("answer", "", json.dumps(everyones))
    try:
        store.wait(["answer"], timedelta(seconds=seconds))
    except RuntimeError:
        store.compare_set("answer", "", "null")
    return json.loads(store.get("answer"))  # type: ignore[no-any-return]
