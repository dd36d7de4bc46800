"""What one rank of a `DistributedTest` runs."""

import faulthandler
import multiprocessing
import os
import pickle
import signal
import sys
import threading
import traceback
from pathlib import Path

import pytest

DUMP_STACK = signal.SIGUSR1


def log_path(folder, index):
    return Path(folder, f"{index}.log")


def stack_path(folder, index):
    return Path(folder, f"{index}.stack")


def main(payload, index, world_size, folder, environment, outcome_pipe):
    os.setsid()
    watchdog = threading.Thread(target=_end_with_pytest, daemon=True)
    watchdog.start()
    with log_path(folder, index).open("w") as log, stack_path(folder, index).open("w") as stack:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
        faulthandler.enable()
        faulthandler.register(DUMP_STACK, stack)
        os.environ.clear()
        os.environ.update(environment)
        outcome = _run(payload, index, world_size, folder)
        sys.stdout.flush()
        sys.stderr.flush()
        outcome_pipe.send(outcome)
        watchdog.join()  # leaving now would cut off a peer that is still receiving from us


def _end_with_pytest():
    multiprocessing.parent_process().join()
    os.killpg(0, signal.SIGKILL)


def _run(payload, index, world_size, folder):
    try:
        _join_job(index, world_size, folder)
        pickle.loads(payload)()
    except pytest.skip.Exception as skipped:
        return "skip", skipped.msg
    except pytest.xfail.Exception as expected:
        return "xfail", expected.msg
    except BaseException:
        return "failed", traceback.format_exc()
    return "passed", ""


def _join_job(index, world_size, folder):
    from tests_extend import machine  # isort: skip
    from tests_extend.sharing import share_a_gpu  # isort: skip

    import torch

    loopback = "lo0" if sys.platform == "darwin" else "lo"
    device = index % torch.cuda.device_count()
    os.environ.update(RANK=str(index), WORLD_SIZE=str(world_size), LOCAL_RANK=str(device))
    os.environ.update(GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback)
    share_a_gpu()
    torch.cuda.set_device(device)
    torch.distributed.init_process_group(
        "nccl" if machine.ON_GPU else "gloo",
        init_method=Path(folder, "store").as_uri(),
        rank=index,
        world_size=world_size,
    )
