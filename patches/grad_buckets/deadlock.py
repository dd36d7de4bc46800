"""Ends a job that an unused parameter has deadlocked, and names the parameter on every rank.

A rank that lacks a gradient sends that bucket after backward, and the others send it during
backward. If backward has a collective of its own, they queue the two in opposite orders, and a GPU
with few work queues never gets past that. The main threads are then blocked in CUDA and cannot
raise, so a thread on each rank looks on, and talks to the others through the job's store.
"""

import atexit
import contextlib
import json
import logging
import os
import threading
import time
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from ..._engine.store import job_store
from .reduction import Reduction

PATIENCE_SECONDS = 60.0
ROUND_SECONDS = 10.0
_USUAL_QUEUES = 8
_SAMPLES = 100


class _Watched(NamedTuple):
    name: str  # the same on all ranks that reduce it
    reduction: "weakref.ref[Reduction]"
    stream: Any  # backward's


_watched: list[_Watched] = []


def is_possible() -> bool:
    queues = os.environ.get("CUDA_DEVICE_MAX_CONNECTIONS", "").strip()
    return queues.isdecimal() and int(queues) < _USUAL_QUEUES


def watch(name: str, order: list[Reduction]) -> None:
    if not _watched:
        stop = threading.Event()
        thread = threading.Thread(target=_look_on, args=(stop,), name="mega_adapt", daemon=True)
        thread.start()
        # A thread that is inside torch when Python exits aborts the process.
        atexit.register(thread.join, 1)
        atexit.register(stop.set)
    for place, reduction in enumerate(order):
        stream = torch.cuda.current_stream()
        _watched.append(_Watched(f"{name}/{place}", weakref.ref(reduction), stream))


def await_backward(reduction: Reduction) -> None:
    """Keeps a bucket that lacks a gradient unsent while backward is stuck, for `_unsent` to see."""
    lacks = reduction.order and reduction.unused() and is_possible()
    if lacks and not torch.cuda.is_current_stream_capturing():
        torch.cuda.current_stream().synchronize()


def _look_on(stop: threading.Event) -> None:
    """Nothing here waits for a rank. Rounds go by the clock, so a restart meets no old key."""
    while not stop.wait(ROUND_SECONDS - time.time() % ROUND_SECONDS):
        latest = max((max(each.touched_at, each.started_at) for _, each in _alive()), default=None)
        if latest is not None and time.perf_counter_ns() - latest > PATIENCE_SECONDS * 1e9:
            with contextlib.suppress(RuntimeError, ValueError):  # the job, and its store, has ended
                _confer(round(time.time() / ROUND_SECONDS), stop)


def _confer(now: int, stop: threading.Event) -> None:
    """One round asks, the next answers, and the third hears the cause."""
    store = dist.PrefixStore("mega_adapt/deadlock", job_store())
    rank, ranks = dist.get_rank(), range(dist.get_world_size())
    if store.check([f"{now - 1}/cause"]):
        cause = store.get(f"{now - 1}/cause").decode()
        logging.getLogger("mega_adapt").critical("mega_adapt stops rank %d: %s", rank, cause)
        time.sleep(ROUND_SECONDS)  # for the others to read it
        os._exit(1)
    if unsent := _unsent():
        store.set(f"{now}/asked", "")
    # Only when asked, since a query would spoil a CUDA graph that an idle trainer is capturing.
    if store.check([f"{now - 1}/asked"]) and _gpu_is_stuck(stop):
        sent = [watched.name for watched, each in _alive() if each.begun]
        store.set(f"{now}/{rank}", json.dumps([sent, unsent]))
        # A job that is only slow has a rank whose GPU waits for its host, and that never answers.
        if store.add(f"{now}/stuck", 1) == len(ranks):
            answers = store.multi_get([f"{now}/{other}" for other in ranks])
            if cause := _cause([json.loads(answer) for answer in answers]):
                store.set(f"{now}/cause", cause)


def _alive() -> Iterator[tuple[_Watched, Reduction]]:
    return ((watched, each) for watched in _watched if (each := watched.reduction()) is not None)


def _unsent() -> dict[str, str]:
    """In a step's last backward pass: each bucket group that waits, and for what parameter."""
    return {
        watched.name: each.name_of(unused[0])
        for watched, each in _alive()
        if not each.begun and (unused := each.unused())
        if any(other.group.per_param_grad_ready_counts for other in each.order or ())
    }


def _gpu_is_stuck(stop: threading.Event) -> bool:
    streams = {watched.stream for watched, _ in _alive()}
    return not any(
        all(stream.query() for stream in streams) or stop.wait(ROUND_SECONDS / 2 / _SAMPLES)
        for _ in range(_SAMPLES)
    )


def _cause(answers: list[tuple[list[str], dict[str, str]]]) -> str:
    senders = {name: rank for rank, (sent, _) in enumerate(answers) for name in sent}
    for rank, (_, unsent) in enumerate(answers):
        for name in filter(senders.__contains__, unsent):
            return (
                f"the job is deadlocked. On rank {rank}, {unsent[name]} got no gradient, while "
                f"rank {senders[name]} is reducing its bucket, and a collective inside backward "
                "cannot get past that reduction. Give the parameter a zero gradient where it is "
                "unused, turn overlap_grad_reduce off, or set CUDA_DEVICE_MAX_CONNECTIONS=32."
            )
    return ""
