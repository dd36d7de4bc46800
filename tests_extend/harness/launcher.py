"""Runs one test on several ranks, and keeps their processes for the next."""

import atexit
import contextlib
import functools
import multiprocessing
import multiprocessing.connection
import multiprocessing.forkserver
import os
import signal
import tempfile
import time
from unittest import mock

import cloudpickle
import pytest

from tests_extend.harness import machine, rank

# How long the other ranks get to report, once one has failed.
_GRACE_SECONDS = 3
_RESET_SECONDS = 60


def _environment(settings):
    paths = os.pathsep.join(filter(None, [str(machine.ROOT), os.environ.get("PYTHONPATH")]))
    one_thread = dict.fromkeys(["OMP_NUM_THREADS", "TORCHINDUCTOR_COMPILE_THREADS"], "1")
    return {**os.environ, **one_thread, "PYTHONPATH": paths, **dict(settings)}


@functools.cache
def _fork_server(settings):
    """Settings are read at import, so ranks with other settings are forked from another process."""
    server = multiprocessing.forkserver.ForkServer()
    server.set_forkserver_preload(["tests_extend.harness.preload"])
    return server


class Pool:
    """A process for each rank, started when first needed. A small job uses the first few."""

    def __init__(self, settings):
        self._settings = settings
        self._processes, self._connections = {}, {}

    def run(self, test, world_size, timeout, folder):
        """Each rank's (kind, text), in the order of arrival. A rank that hangs has none."""
        ranks, reusable = range(world_size), False
        try:
            for index in set(ranks) - set(self._processes):
                self._start(index)
            job = test, world_size, folder, _environment(self._settings)
            outcomes = self._ask(ranks, job, timeout)
            kinds = [kind for kind, _ in outcomes.values()]
            if kinds in (["passed"] * world_size, ["skip"] * world_size):
                obstacles = self._ask(ranks, "reset", _RESET_SECONDS)
                reusable = list(obstacles.values()) == [("passed", None)] * world_size
                if not reusable:
                    print(f"The ranks cannot serve another test: {obstacles}")
            return outcomes
        finally:
            if not reusable:
                self.end(ranks)

    def _start(self, index):
        context = multiprocessing.get_context("forkserver")
        self._connections[index], theirs = context.Pipe()
        process = context.Process(target=rank.main, args=(index, theirs))
        fork = _fork_server(self._settings).connect_to_new_process
        with (
            mock.patch.dict(os.environ, _environment(self._settings)),
            mock.patch.object(multiprocessing.forkserver, "connect_to_new_process", fork),
            theirs,
        ):
            process.start()
        self._processes[index] = process

    def _ask(self, ranks, message, timeout):
        outcomes, running = {}, {self._connections[index]: index for index in ranks}
        for connection in running:
            connection.send(message)
        deadline = time.monotonic() + timeout
        while running and time.monotonic() < deadline:
            for connection in multiprocessing.connection.wait(running, deadline - time.monotonic()):
                index = running.pop(connection)
                outcomes[index] = self._receive(index)
                if outcomes[index][0] != "passed":
                    deadline = min(deadline, time.monotonic() + _GRACE_SECONDS)
        for index in running.values():
            with contextlib.suppress(ProcessLookupError):
                os.kill(self._processes[index].pid, rank.DUMP_STACK)
        if running:
            time.sleep(0.5)
        return outcomes

    def _receive(self, index):
        try:
            return self._connections[index].recv()
        except (EOFError, ConnectionError):
            self._processes[index].join(_GRACE_SECONDS)
            return "failed", f"The process died with exit code {self._processes[index].exitcode}."

    def end(self, ranks=None):
        ending = [index for index in self._processes if ranks is None or index in ranks]
        for index in ending:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._processes[index].pid, signal.SIGKILL)  # with whatever it started
            self._processes[index].kill()
        for index in ending:
            self._processes.pop(index).join()
            self._connections.pop(index).close()


@functools.cache
def _shared_pool(settings):
    pool = Pool(settings)
    atexit.register(pool.end)
    return pool


def run_on_ranks(test, world_size, timeout=300, fresh=False, **variables):
    """Returns what each rank returned. The variables are `MEGA_ADAPT_` settings for the ranks."""
    __tracebackhide__ = True
    try:
        payload = cloudpickle.dumps(test)
    except Exception as error:
        pytest.fail(f"A fixture or parameter cannot be pickled for the ranks: {error}")
    inherited = {k: v for k, v in os.environ.items() if k.startswith("MEGA_ADAPT_")}
    settings = frozenset((inherited | variables).items())
    pool = Pool(settings) if fresh else _shared_pool(settings)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        try:
            outcomes = pool.run(payload, world_size, timeout, folder)
        finally:
            if fresh:
                pool.end()
        for index in range(world_size):
            with contextlib.suppress(FileNotFoundError):
                if output := rank.log_path(folder, index).read_text(errors="replace"):
                    print(f"--- output of rank {index} ---\n{output}")
        _judge(outcomes, world_size, timeout, folder)
    return [outcomes[index][1] for index in range(world_size)]


def _judge(outcomes, world_size, timeout, folder):
    __tracebackhide__ = True
    problems = [
        f"Rank {i} failed:\n{text}" for i, (kind, text) in outcomes.items() if kind == "failed"
    ]
    if not problems:
        for kind, text in outcomes.values():
            if kind != "passed":
                getattr(pytest, kind)(text)
    how = "was still running" if problems else f"hung, and timed out after {timeout} s"
    for index in sorted(set(range(world_size)) - set(outcomes)):
        stack = rank.stack_path(folder, index)
        problems.append(f"Rank {index} {how}:\n{stack.read_text() if stack.exists() else ''}")
    if problems:
        pytest.fail("\n".join(problems), pytrace=False)
