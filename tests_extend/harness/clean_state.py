"""The state in which every test finds a rank, and the way back to it."""

import contextlib
import gc
import importlib
import pkgutil
import random
import sys
from unittest import mock

from tests_extend.harness import machine

# isort: split
import mega_adapt
import psutil
import torch
import torch._dynamo
import torch.distributed as dist

from benchmarks.harness import lora
from tests_extend.harness.snapshot import Snapshot

_RESTORED_PACKAGES = "megatron", "mega_adapt", "verl", "swift", "mcore_bridge", "slime", "nemo_rl"
# What tests and Megatron import inside functions. Some releases lack some of them.
_IMPORTED_LATE = (
    "megatron.core.extensions.kitchen",
    "megatron.core.fusions.fused_cross_entropy",
    "megatron.core.fusions.fused_embedding_wgrad",
    "megatron.core.fusions.fused_swiglu_triton",
    "megatron.core.models.gpt",
    "megatron.training",
)
# These come after `adapter_module`, which keeps the rest of Megatron-Bridge from loading.
_IMPORTED_BY_ADAPTERS = (
    "megatron.bridge.models.conversion.quantization_utils",
    "megatron.bridge.models.common.nvfp4_grouped_linear",
)
# Frameworks replace functions in these, and so do the tests that imitate them.
_TORCH_MODULES = torch, torch.cuda, torch.nn.functional, dist, dist.distributed_c10d


def _restored_modules():
    modules = list(sys.modules.items())
    return {name: each for name, each in modules if name.partition(".")[0] in _RESTORED_PACKAGES}


def _torch_settings():
    return (
        torch.get_default_dtype(),
        torch.get_default_device(),
        torch.is_grad_enabled(),
        torch.is_anomaly_enabled(),
        torch.are_deterministic_algorithms_enabled(),
        torch.backends.cuda.matmul.allow_tf32,
        torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction,
        torch._C._len_torch_function_stack(),
        torch._C._len_torch_dispatch_stack(),
    )


class CleanState:
    def __init__(self):
        self._modules = {}
        ours = pkgutil.walk_packages(mega_adapt.__path__, "mega_adapt.")
        for name in *_IMPORTED_LATE, *(each.name for each in ours if "__main__" not in each.name):
            with contextlib.suppress(ImportError):
                importlib.import_module(name)
        with contextlib.suppress(ImportError):
            lora.adapter_module("bridge")
            for name in _IMPORTED_BY_ADAPTERS:
                importlib.import_module(name)
        self.remember()

    def remember(self):
        """Call it after importing a test and before running it."""
        if self._modules.keys() != _restored_modules().keys():
            self._modules = _restored_modules()
            self._snapshot = Snapshot(self._modules.values())
            self._settings = _torch_settings()
            self._functions = [
                (vars(module), {name: f for name, f in vars(module).items() if _is_function(f)})
                for module in _TORCH_MODULES
            ]
            gc.freeze()  # or every collection would go through all of torch and Megatron
        random.seed(0)
        torch.manual_seed(0)

    def restore(self):
        """Returns why this process cannot serve another test, if it cannot."""
        if imported := _restored_modules().keys() - self._modules.keys():
            return f"it imported {sorted(imported)}, which _IMPORTED_LATE lacks"
        if psutil.Process().children():
            return "it left a process running"
        if _torch_settings() != self._settings:
            return "it changed a setting of torch's"
        mock.patch.stopall()
        for namespace, functions in self._functions:
            namespace.update(functions)
        if machine.ON_GPU:
            torch.cuda.synchronize()
            torch.cuda.set_stream(torch.cuda.default_stream())
        if dist.is_initialized():
            dist.destroy_process_group()
        torch._dynamo.reset()
        torch.compiler.set_stance("default")
        # Triton's interpreter adds names to a kernel's module, once, and goes on relying on them.
        kernels = [vars(each) for name, each in self._modules.items() if ".kernels." in name]
        grown = [dict(namespace) for namespace in kernels]
        self._snapshot.restore()
        for namespace, names in zip(kernels, grown, strict=True):
            namespace.update(names | namespace)
        gc.collect()
        if machine.ON_GPU:
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
        return None


def _is_function(value):
    return type(value).__name__ in ("function", "builtin_function_or_method")


CLEAN = CleanState()
