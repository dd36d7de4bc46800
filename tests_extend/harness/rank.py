"""What one rank of a `DistributedTest` runs: a test, a reset, the next test."""

import contextlib
import faulthandler
import functools
import multiprocessing
import os
import pickle
import signal
import sys
import threading
import traceback
import warnings
from pathlib import Path

import pytest

DUMP_STACK = signal.SIGUSR1


def log_path(folder, index):
    return Path(folder, f"{index}.log")


def stack_path(folder, index):
    return Path(folder, f"{index}.stack")


def main(index, connection):
    os.setsid()
    threading.Thread(target=_end_with_pytest, daemon=True).start()
    while True:
        test, world_size, folder, environment = connection.recv()
        os.environ.clear()
        os.environ.update(environment)
        with _output_in(folder, index):
            connection.send(_outcome(_run, test, index, world_size, folder))
            connection.recv()  # resetting sooner would cut off a peer that is still receiving
            connection.send(_outcome(_reset))


def _end_with_pytest():
    multiprocessing.parent_process().join()
    os.killpg(0, signal.SIGKILL)


@contextlib.contextmanager
def _output_in(folder, index):
    with log_path(folder, index).open("w") as log, stack_path(folder, index).open("w") as stack:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
        faulthandler.enable()
        faulthandler.register(DUMP_STACK, stack)
        yield


def _outcome(function, *arguments):
    try:
        return "passed", function(*arguments)
    except pytest.skip.Exception as skipped:
        return "skip", skipped.msg
    except pytest.xfail.Exception as expected:
        return "xfail", expected.msg
    except BaseException:
        return "failed", traceback.format_exc()
    finally:
        sys.stdout.flush()
        sys.stderr.flush()


def _run(pickled_test, index, world_size, folder):
    # Not at the top: pytest's own process imports this file too.
    from tests_extend.harness.clean_state import CLEAN

    _join_job(index, world_size, folder)
    test = pickle.loads(pickled_test)
    CLEAN.remember()
    with warnings.catch_warnings(), contextlib.chdir("."):
        return test()


def _reset():
    from tests_extend.harness.clean_state import CLEAN

    return CLEAN.restore()


def _join_job(index, world_size, folder):
    from tests_extend.harness import machine  # isort: skip
    from tests_extend.harness.sharing import share_a_gpu  # isort: skip

    import torch

    loopback = "lo0" if sys.platform == "darwin" else "lo"
    device = index % torch.cuda.device_count()
    os.environ.update(RANK=str(index), WORLD_SIZE=str(world_size), LOCAL_RANK=str(device))
    os.environ.update(GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback)
    share_a_gpu()
    _share_one_gloo_thread(loopback)
    torch.cuda.set_device(device)
    torch.distributed.init_process_group(
        "nccl" if machine.ON_GPU else "gloo",
        init_method=Path(folder, "store").as_uri(),
        rank=index,
        world_size=world_size,
    )


@functools.cache
def _share_one_gloo_thread(interface):
    """Each gloo group would have a thread that polls, and Megatron makes dozens of groups."""
    from torch.distributed import ProcessGroupGloo, distributed_c10d

    device = ProcessGroupGloo.create_device(interface=interface)

    class OnOneDevice(ProcessGroupGloo):
        def __init__(self, store, rank, size, timeout, **_):
            options = ProcessGroupGloo._Options()
            options._devices, options._timeout = [device], timeout
            super().__init__(store, rank, size, options)

    distributed_c10d.ProcessGroupGloo = OnOneDevice
    if hasattr(os, "SCHED_BATCH"):  # or that thread spins whenever it interrupts a lock's holder
        for thread in os.listdir("/proc/self/task"):
            os.sched_setscheduler(int(thread), os.SCHED_BATCH, os.sched_param(0))
