"""What runs in a rival's own process. Megatron is imported only once the stack is chosen."""

import atexit
import contextlib
import functools
import gc
import importlib
import logging
import os
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from benchmarks.harness import apex_wgrad, kernel_kinds
from benchmarks.harness.models import Model
from benchmarks.harness.recipes import RECIPES
from benchmarks.harness.rows import FEATURES, Row

_NOT_IN_PIP = ("transformer_engine", "apex", "amp_C", "flash_attn", apex_wgrad.MODULE)

_kept: dict[Model, Any] = {}


class Turn(NamedTuple):
    first_steps: list[tuple[float, float]]  # the loss and the gradient's norm
    ms: list[float]
    peak_mib: float
    resting_mib: float  # the weights, their gradients and the optimizer's state
    ran: list[str]  # our features that have run in this process
    optimizer_ms: list[float]  # of `optimizer.step()` from an idle GPU, where the recipe changes it

    @property
    def activation_mib(self) -> float:
        """All that a step adds at its peak, the logits and backward's temporaries included."""
        return self.peak_mib - self.resting_mib


def choose_stack(row: Row) -> None:
    os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "1")
    os.environ["NVTE_FP8_BLOCK_SCALING_FP32_SCALES"] = "1"  # as Megatron's recipes do on Hopper
    os.environ["NVTE_USE_CUTLASS_GROUPED_GEMM"] = str(int(row.cutlass))
    warnings.simplefilter("ignore")
    logging.getLogger("megatron").setLevel(logging.ERROR)
    if row.stack == "pip":
        sys.modules.update(dict.fromkeys(_NOT_IN_PIP))  # importing one is now an ImportError
    else:
        apex_wgrad.provide()
    if row.checkout:
        sys.path.insert(0, os.path.abspath(row.checkout))
    if row.features:
        print(f"{row.name} runs {importlib.import_module('mega_adapt').__path__[0]}", flush=True)


def start(row: Row) -> None:
    choose_stack(row)
    from megatron.core import parallel_state

    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    atexit.register(dist.destroy_process_group)
    parallel_state.initialize_model_parallel()


def rehearse(model: Model, row: Row) -> None:
    """Loads libraries and starts compilers, on a model so small that all rivals can at once."""
    layers = model.layers if model.experts else 1  # the aux losses' tracker keeps its first size
    small = model._replace(layers=layers, hidden=256, ffn=256, vocabulary=1024, sequence=256)
    small = small._replace(experts=model.experts and 16, microbatch=512, microbatches=1)
    with _trainer(small, row, small.microbatch) as trainer:
        trainer.step()


def take(model: Model, row: Row, microbatch: int, seconds: float) -> Turn:
    """Builds the model, times steps for that long, and leaves the GPU to the next rival."""
    with _trainer(model, row, microbatch) as trainer:
        first_steps = _warmed_up(trainer, model, microbatch)
        torch.cuda.reset_peak_memory_stats()
        resting, ms = torch.cuda.memory_allocated(), list[float]()
        while sum(ms) < seconds * 1000:
            ms.append(_ms_of(trainer.step))
        peak = torch.cuda.max_memory_allocated() + _held_by_graphs()
        alone = _optimizer_alone(trainer, seconds) if RECIPES[model.recipe].optimizer else []
    return Turn(first_steps, ms, peak / 2**20, resting / 2**20, features_that_ran(), alone)


def build(model: Model, row: Row, microbatch: int) -> None:
    """For an offloaded recipe, whose rivals all build their models at once and keep them."""
    with _trainer(model, row, microbatch):
        pass


def _warmed_up(trainer: Any, model: Model, microbatch: int) -> list[tuple[float, float]]:
    """The optimizer makes its state in the first step, and the allocator settles in the second."""
    count = model.microbatch // microbatch
    if trainer.has_stepped:  # it was kept, but the allocator's cache was not
        trainer.step(count)
    else:
        # Each packed row has a shape of its own, which attention must have met before it is timed.
        first = trainer.step(None if RECIPES[model.recipe].packed else count)
        trainer.first_steps = [first, trainer.step(count)]
    return trainer.first_steps


def _optimizer_alone(trainer: Any, seconds: float) -> list[float]:
    """On the last step's gradients, which are given the norm 2 each time, and so are clipped."""
    buffers, ms = [*trainer.ddp.buffers, *trainer.ddp.expert_parallel_buffers], list[float]()
    while sum(ms) < seconds * 1000 and len(ms) < 9:
        norm = torch.stack([each.grad_data.norm() for each in buffers]).norm()
        for each in buffers:
            each.grad_data.mul_(2 / norm)
        ms.append(_ms_of(trainer.optimizer.step))
    return ms


def _ms_of(run: Callable[[], object]) -> float:
    torch.cuda.synchronize()
    started = time.perf_counter()
    run()
    torch.cuda.synchronize()
    return (time.perf_counter() - started) * 1000


def profile(model: Model, row: Row, microbatch: int) -> dict[str, Any]:
    with _trainer(model, row, microbatch) as trainer:
        for _ in range(2):
            trainer.step(1)
        found = kernel_kinds.profile(trainer.step)
        return found | {"busiest_experts": trainer.busiest_experts()}


@functools.lru_cache(1)
def _forget_other_shapes(model: Model) -> None:
    """Or torch.compile would give this model kernels that suit any shape."""
    torch.compiler.reset()


@contextlib.contextmanager
def _trainer(model: Model, row: Row, microbatch: int) -> Iterator[Any]:
    from benchmarks.harness.trainer import Trainer

    _forget_other_shapes(model)
    if row.features:
        off = set(FEATURES) - set(row.features)
        settings = {} if row.checkout else {"activation_memory_mib": row.activation_memory_mib}
        settings |= {"disable": off, "head_memory_mib": row.head_memory_mib}
        sys.modules["mega_adapt"].configure(**settings)
    torch.set_num_threads(row.threads)
    for other in set(_kept) - {model}:
        _free(_kept.pop(other))
    trainer = _kept.pop(model, None) or Trainer(model, row, microbatch)
    try:
        yield trainer
    finally:
        if RECIPES[model.recipe].is_offloaded:  # pinning its memory takes many steps' time
            _kept[model] = trainer
            torch.cuda.empty_cache()
        else:
            _free(trainer)


def _free(trainer: Any) -> None:
    trainer.close()
    vars(trainer).clear()
    gc.collect()  # Megatron's gradient hooks tie a model into cycles
    torch.cuda.empty_cache()


def _held_by_graphs() -> int:
    """The allocator counts a graph's activations as free, though nothing else can use them."""
    pools = [each for each in torch.cuda.memory_snapshot() if any(each["segment_pool_id"])]
    return sum(each["total_size"] - each["allocated_size"] for each in pools)


def features_that_ran() -> list[str]:
    rows = sys.modules["mega_adapt"].status() if "mega_adapt" in sys.modules else ()
    return sorted({row.feature for row in rows if row.ran}.intersection(FEATURES))
