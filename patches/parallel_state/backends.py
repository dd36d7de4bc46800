"""Apex's backend arguments: honoured, or refused before any group is made."""

import os
from typing import Any

from ..._engine import feature_named

_FOR_PIPELINES = ("nccl", "ucc")  # all that Megatron takes


def cleaned(argument: str, backend: Any) -> str | None:
    if backend is not None and not isinstance(backend, str):
        raise TypeError(f"{argument} must be a backend's name, such as 'nccl', not {backend!r}.")
    return (backend or "").strip().lower() or None


def for_pipeline(backend: str | None) -> str | None:
    """Megatron's `pipeline_model_parallel_comm_backend` for Apex's `p2p_backend`."""
    if backend in _FOR_PIPELINES:
        _require_usable("p2p_backend", backend)
        # Megatron would refuse this only after it has made half of its groups.
        if backend == "ucc" and os.environ.get("CUDA_DEVICE_MAX_CONNECTIONS") == "1":
            raise ValueError(
                "p2p_backend='ucc' cannot be honoured: Megatron refuses UCC with "
                "CUDA_DEVICE_MAX_CONNECTIONS=1. Raise that variable, or use 'nccl'."
            )
        return backend
    if backend is not None and backend != _jobs_backend():
        raise ValueError(
            f"p2p_backend={backend!r} cannot be honoured: Megatron's pipeline runs over 'nccl', "
            f"'ucc' or the job's own backend, which is {_jobs_backend()!r}. Pass one of those."
        )
    return None


def require_default(backend: str | None) -> None:
    if backend is None or _in_effect(backend) == _jobs_backend():
        return
    _require_usable("default_backend", backend)
    raise ValueError(
        f"default_backend={backend!r} cannot be honoured: Megatron's groups take the job's "
        f"backend, which is {_jobs_backend()!r}. Pass {backend!r} to init_process_group, "
        "or leave default_backend out."
    )


def require_mpi() -> None:
    import torch.distributed as dist

    if not dist.is_mpi_available():
        raise ValueError(
            "init_mpi_proc_group=True cannot be honoured: this torch was built without MPI. "
            "Use a build that has it, or leave init_mpi_proc_group out."
        )


def make_mpi_group() -> None:
    import torch.distributed as dist

    # Made for its side effect, which is to start MPI. Every rank arrives, as all pass the flag.
    dist.new_group(backend="mpi")


def _in_effect(backend: str) -> str:
    on_cpu = feature_named("cpu").is_set_up
    return "gloo" if on_cpu and backend == "nccl" else backend


def _jobs_backend() -> str:
    import torch.distributed as dist

    # Such as "cpu:gloo,cuda:nccl". `get_backend` says "undefined" if the script named none.
    by_device = dict(pair.split(":") for pair in dist.get_backend_config().split(","))
    return by_device.get("cuda") or next(iter(by_device.values()))


def _require_usable(argument: str, backend: str) -> None:
    import torch
    import torch.distributed as dist

    actual = _in_effect(backend)
    if not dist.is_backend_available(actual):
        cause = f"this torch has no {backend.upper()} backend"
    elif actual == "nccl" and not torch.cuda.is_available():
        cause = "NCCL needs a GPU, and torch finds none"
    else:
        return
    raise ValueError(
        f"{argument}={backend!r} cannot be honoured: {cause}. "
        f"Leave {argument} out to use the job's backend."
    )
