"""The `cpu` feature: what Megatron asks of CUDA is done on the CPU, over gloo."""

import contextlib
import functools
import logging
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from ..._engine import Feature, Patch, Record
from . import stand_ins


def _with(replacement: Any) -> Callable[..., Any]:
    return lambda original, record: replacement


def _returning(value: Any) -> Callable[..., Any]:
    return _with(lambda *args, **kwargs: value)


def _redirect_devices() -> None:
    from .devices import CudaOnCpu

    CudaOnCpu().__enter__()
    # One generator now serves as both, so Megatron would warn at every dropout.
    logging.getLogger("megatron.core.tensor_parallel.random").addFilter(
        lambda record: "CPU RNG state changed" not in record.getMessage()
    )


def _redirecting_too(original: Callable[..., Any], record: Record) -> Callable[..., Any]:
    """torch suspends the redirection inside any call that it redirects, `backward` included."""

    def run_backward(*args: Any, **kwargs: Any) -> Any:
        from .devices import CudaOnCpu

        with CudaOnCpu():
            return original(*args, **kwargs)

    return run_backward


def _with_two_memories(original: Callable[..., Any], record: Record) -> Callable[..., Any]:
    """The offloaded optimizer goes by `is_cuda` as it shares out the weights."""

    def share_out(*args: Any, **kwargs: Any) -> Any:
        from .devices import AsIfOnCuda

        with AsIfOnCuda():
            return original(*args, **kwargs)

    return share_out


def _without_cuda(original: Callable[..., Any], record: Record) -> Callable[..., Any]:
    return functools.partial(original, allow_no_cuda=True)


# Megatron checks its flags against the GPU's generation, so a rehearsal has to name one.
_HOPPER = SimpleNamespace(name="CPU", major=9, minor=0, total_memory=0, multi_processor_count=1)
_NO_PROFILER = SimpleNamespace(cudaProfilerStart=lambda: 0, cudaProfilerStop=lambda: 0)

_TORCH = {
    "autograd._engine_run_backward": _redirecting_too,
    "cuda.is_available": _returning(False),
    "cuda.current_device": _returning(0),
    "cuda.device_count": _returning(1),
    "cuda.get_device_properties": _returning(_HOPPER),
    "cuda.get_device_capability": _returning((_HOPPER.major, _HOPPER.minor)),
    "cuda.mem_get_info": _returning((0, 0)),
    "cuda.reset_peak_memory_stats": _returning(None),
    "cuda.set_device": _returning(None),
    "cuda.synchronize": _returning(None),
    "cuda.is_current_stream_capturing": _returning(False),
    "cuda.Stream": stand_ins.stream_class,
    "cuda.Event": stand_ins.event_class,
    "cuda.current_stream": _with(stand_ins.stream),
    "cuda.default_stream": _with(stand_ins.stream),
    "cuda.set_stream": _returning(None),
    "cuda.stream": _returning(contextlib.nullcontext()),
    "cuda.nvtx.range_push": _returning(0),
    "cuda.nvtx.range_pop": _returning(0),
    "cuda.cudart": _returning(_NO_PROFILER),
    "cuda.check_error": _returning(None),
    "autograd.profiler.emit_nvtx": _returning(contextlib.nullcontext()),
    "cuda.manual_seed": _with(stand_ins.manual_seed),
    "cuda.initial_seed": _with(stand_ins.initial_seed),
    "cuda.get_rng_state": _with(stand_ins.get_rng_state),
    "cuda.random.get_rng_state": _with(stand_ins.get_rng_state),
    "cuda.set_rng_state": _with(stand_ins.set_rng_state),
    "distributed.init_process_group": stand_ins.over_gloo,
    "distributed.new_group": stand_ins.over_gloo,
    "distributed.all_gather": stand_ins.of_unequal_parts,
}

CPU = Feature(
    "cpu",
    opt_in=True,
    setup=_redirect_devices,
    patches=(
        *(Patch(name, ("torch",), wrapper) for name, wrapper in _TORCH.items()),
        Patch(
            "_set_cuda_rng_state",
            ("megatron.core.tensor_parallel.random",),
            _with(stand_ins.set_rng_state),
        ),
        Patch(
            "initialize_megatron",
            ("megatron.training.initialize",),
            _without_cuda,
            optional=True,
        ),
        Patch(
            "initialize_megatron",
            ("megatron.bridge.training.initialize",),
            _without_cuda,
            optional=True,
        ),
        Patch(
            "HybridDeviceOptimizer._get_sub_optimizer_param_groups",
            ("megatron.core.optimizer.cpu_offloading.hybrid_optimizer",),
            _with_two_memories,
            optional=True,
        ),
        # Compiling Megatron's small fusions for the CPU takes longer than a rehearsal.
        Patch("jit_fuser", ("megatron.core.jit",), _with(lambda function: function)),
    ),
)
