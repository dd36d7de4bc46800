"""A process for each rival: Megatron looks for Transformer Engine, and we patch, at import."""

import multiprocessing
import os
import signal
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ProcessPoolExecutor
from typing import Any, Self

from benchmarks.harness import turns
from benchmarks.harness.rows import Row


class Processes:
    def __init__(self) -> None:
        self._pools: dict[object, ProcessPoolExecutor] = {}
        self._ids: dict[object, Future[int]] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._end(list(self._pools))

    def call(self, function: Callable[..., Any], model: Any, row: Row, *more: Any) -> Future[Any]:
        if row.rival not in self._pools:
            spawn = multiprocessing.get_context("spawn")
            self._pools[row.rival] = ProcessPoolExecutor(1, spawn, turns.start, (row,))
            self._ids[row.rival] = self._pools[row.rival].submit(os.getpid)
        return self._pools[row.rival].submit(function, model, row, *more)

    def replace(self, row: Row) -> None:
        """Frees what the process holds: a step that ran out of memory never gives it back."""
        self._end([row.rival])

    def kill(self, row: Row) -> None:
        """For a call that does not return."""
        os.kill(self._ids[row.rival].result(), signal.SIGKILL)
        self._end([row.rival])

    def _end(self, rivals: Iterable[object]) -> None:
        for rival in rivals:
            self._pools.pop(rival).shutdown(cancel_futures=True)
