"""This rank's share of the host: its cores, its memory, and memory that the GPU can reach."""

import contextlib
import math
import mmap
import os
from collections.abc import Iterator
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor

_CGROUP = Path("/sys/fs/cgroup")


def ranks() -> int:
    """Those on this host. torchrun says how many; under Ray or Slurm, each GPU counts as one."""
    if (told := int(os.environ.get("LOCAL_WORLD_SIZE", 1))) > 1:
        return told
    gpus = len(list(Path("/dev").glob("nvidia[0-9]*")))
    return max(1, min(gpus, dist.get_world_size() if dist.is_initialized() else 1))


def cores() -> int:
    """A launcher may already have bound this rank to its share. Process 1 has the container's."""
    quota, period = _limit("cpu.max") or [math.inf, 1]
    everyones = min(len(os.sched_getaffinity(1)), quota / period)
    return max(1, min(len(os.sched_getaffinity(0)), int(everyones // ranks())))


@contextlib.contextmanager
def using_threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def free_bytes() -> int:
    """What the host, and the container's limit, leave without swapping."""
    free = _figures(Path("/proc/meminfo"))["MemAvailable:"] * 1024
    if not (limit := _limit("memory.max")):
        return free
    used = _figures(_CGROUP / "memory.stat")
    return min(free, int(limit[0]) - used["anon"] - used["shmem"])


def _limit(name: str) -> list[float]:
    """The container's, if it has one."""
    words = (_CGROUP / name).read_text().split() if (_CGROUP / name).exists() else ["max"]
    return [] if words[0] == "max" else list(map(float, words))


def _figures(path: Path) -> dict[str, int]:
    return {name: int(value) for name, value, *_ in map(str.split, path.read_text().splitlines())}


class _Pinned(mmap.mmap):
    """Shared, since a fork would copy every private page that is pinned."""

    address = process = 0

    def __del__(self) -> None:
        if self.process == os.getpid():
            torch.cuda.cudart().cudaHostUnregister(self.address)


def pinned_zeros(like: Tensor) -> Tensor:
    """Of the exact size. torch's own pinned allocator rounds up to a power of two."""
    pages = _Pinned(-1, like.nbytes)
    tensor = torch.frombuffer(pages, dtype=like.dtype).view(like.shape)
    if torch.cuda.is_available():
        status = torch.cuda.cudart().cudaHostRegister(tensor.data_ptr(), like.nbytes, 0)
        torch.cuda.check_error(status)
        pages.address, pages.process = tensor.data_ptr(), os.getpid()
    return tensor


def pin(tensor: Tensor) -> None:
    """In place, for whoever else holds the tensor."""
    if torch.cuda.is_available() and not tensor.is_pinned():
        tensor.data = pinned_zeros(tensor).copy_(tensor)
