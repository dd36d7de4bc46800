"""Starts the ranks of one test, collects their outcomes and ends them."""

import contextlib
import multiprocessing
import multiprocessing.connection
import os
import signal
import tempfile
import time
from unittest import mock

import cloudpickle
import pytest

from tests_extend import machine
from tests_extend.unit_tests import rank

# How long the other ranks get to report, once one has failed.
_GRACE_SECONDS = 3


def _settings():
    return {name: value for name, value in os.environ.items() if name.startswith("MEGA_ADAPT_")}


_PRELOADED_SETTINGS = _settings()


def _context():
    if _settings() != _PRELOADED_SETTINGS:  # they are read at import, so a fork would miss them
        return multiprocessing.get_context("spawn")
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["tests_extend.unit_tests.preload"])
    return context


def run_on_ranks(test, world_size, timeout):
    __tracebackhide__ = True
    try:
        payload = cloudpickle.dumps(test)
    except Exception as error:
        pytest.fail(f"A fixture or parameter cannot be pickled for the ranks: {error}")
    with tempfile.TemporaryDirectory() as folder:
        ranks = {}
        try:
            _start(ranks, payload, world_size, folder)
            outcomes = _collect(ranks, timeout)
        finally:
            _end(ranks.values())
        for index in range(world_size):
            with contextlib.suppress(FileNotFoundError):
                if output := rank.log_path(folder, index).read_text(errors="replace"):
                    print(f"--- output of rank {index} ---\n{output}")
        _judge(outcomes, world_size, timeout, folder)


def _start(ranks, payload, world_size, folder):
    context = _context()
    paths = os.pathsep.join(filter(None, [str(machine.ROOT), os.environ.get("PYTHONPATH")]))
    with mock.patch.dict(os.environ, OMP_NUM_THREADS="1", PYTHONPATH=paths):
        for index in range(world_size):
            reader, writer = context.Pipe(duplex=False)
            arguments = payload, index, world_size, folder, dict(os.environ), writer
            process = context.Process(target=rank.main, args=arguments, name=str(index))
            process.start()
            ranks[reader] = process
            writer.close()


def _collect(ranks, timeout):
    """Each rank's (kind, text), in the order of arrival. A rank that hangs has none."""
    outcomes, running = {}, dict(ranks)
    deadline = time.monotonic() + timeout
    while running and time.monotonic() < deadline:
        for reader in multiprocessing.connection.wait(running, deadline - time.monotonic()):
            process = running.pop(reader)
            try:
                outcome = reader.recv()
            except EOFError:
                process.join(_GRACE_SECONDS)
                outcome = "failed", f"The process died with exit code {process.exitcode}."
            outcomes[int(process.name)] = outcome
            if outcome[0] != "passed":
                deadline = min(deadline, time.monotonic() + _GRACE_SECONDS)
    for process in running.values():
        with contextlib.suppress(ProcessLookupError):
            os.kill(process.pid, rank.DUMP_STACK)
    if running:
        time.sleep(0.5)
    return outcomes


def _end(processes):
    for process in processes:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)  # the rank, and whatever it started
        process.kill()
    for process in processes:
        process.join()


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
