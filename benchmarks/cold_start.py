"""What the first step of a new process costs when nothing has been compiled yet.

Stock's first step is slow too: it starts cuBLAS, cuDNN and Triton, and compiles kernels of its own.
So each side gets a process and empty caches, and our cost is the difference between the two.
"""

import contextlib
import multiprocessing
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch

from benchmarks.trainer import Setup, Sizes, Trainer
from examples.train_gpt import initialize

Figures = dict[str, float]


def _first_steps(sizes: Sizes, setup: Setup) -> Figures:
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as empty:
        os.environ.update(TRITON_CACHE_DIR=empty, TORCHINDUCTOR_CACHE_DIR=empty)
        initialize(tp=1, pp=1, seed=0)
        trainer, seconds = Trainer(sizes, setup), []
        for _ in range(4):
            torch.cuda.synchronize()
            started = time.perf_counter()
            trainer.step()
            torch.cuda.synchronize()
            seconds.append(time.perf_counter() - started)
        kernels = len(list(Path(empty).rglob("*.cubin")))
    torch.distributed.destroy_process_group()
    first, warm = seconds[0], statistics.median(seconds[1:])
    times = {"first_s": first, "warm_s": warm, "extra_s": first - warm}
    return {name: round(value, 3) for name, value in times.items()} | {"kernels": kernels}


def _imported() -> None:
    """Unpickling this function makes a worker import torch and Megatron."""


@contextlib.contextmanager
def prepared(setups: Mapping[str, Setup]) -> Iterator[Callable[[Sizes], dict[str, Figures]]]:
    """Starts a process per set-up, and yields the function that times them, one after another.

    Call it after this process has trained, or the first of them alone would pay for reading CUDA's
    libraries from disk.
    """
    spawn = multiprocessing.get_context("spawn")
    with contextlib.ExitStack() as stack:
        pools = {name: stack.enter_context(ProcessPoolExecutor(1, spawn)) for name in setups}
        imports = [pool.submit(_imported) for pool in pools.values()]

        def time_them(sizes: Sizes) -> dict[str, Figures]:
            for pending in imports:
                pending.result()
            results = {}
            for name, pool in pools.items():
                with pool:  # its exit frees the GPU's memory for the next
                    results[name] = pool.submit(_first_steps, sizes, setups[name]).result()
            return results

        yield time_them
