"""What the tests run on. Importing this prepares the process, and must precede Triton."""

import importlib.util
import os
import pkgutil
import sys
from pathlib import Path
from unittest import mock

# Counts GPUs without initialising CUDA, which a forked rank could not inherit.
os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")
# Transformer Engine would multiply fp32 in TF32, which no fp32 tolerance allows.
os.environ.setdefault("NVIDIA_TF32_OVERRIDE", "0")

import mega_adapt
import torch

ROOT = Path(__file__).resolve().parents[2]
ON_GPU = torch.cuda.is_available()
DEVICE = "cuda" if ON_GPU else "cpu"
HAS_TE = ON_GPU and importlib.util.find_spec("transformer_engine") is not None


def run_time_range(*bounds):
    """The interpreter's own fails on NumPy 2.4, and a `while` loop would not be pipelined."""
    return range(*(each if isinstance(each, int) else _number(each) for each in bounds))


def _number(bound):
    return bound.handle.data.item() if hasattr(bound, "handle") else int(bound)


def _prepare_the_interpreter_once_per_launch():
    """Triton patches its language anew at each call of a helper, which is half of a test's time."""
    from triton.runtime import interpreter

    patch, launch, ready = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()

    def patch_once(function):
        if id(function.__globals__) in ready:
            return None
        ready.add(id(function.__globals__))
        return patch(function)

    def launch_afresh(*args, **kwargs):
        ready.clear()
        return launch(*args, **kwargs)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, launch_afresh


def _convert_fp8_as_a_gpu_does():
    """The interpreter rounds it wrongly, and knows no NaN or saturation."""
    from triton import language as tl
    from triton.runtime import interpreter

    convert = interpreter._convert_float
    types = {tl.float8e4nv: torch.float8_e4m3fn, tl.float8e5: torch.float8_e5m2}

    def converted(data, source, target, rounding):
        if source == tl.float32 and target in types:
            largest = torch.finfo(types[target]).max
            return (
                torch.tensor(data)
                .clamp(-largest, largest)
                .to(types[target])
                .view(torch.uint8)
                .numpy()
            )
        if source in types and target == tl.float16:
            return torch.tensor(data).view(types[source]).half().numpy()
        return convert(data, source, target, rounding)

    interpreter._convert_float = converted


if not ON_GPU:
    mega_adapt.configure(cpu=True)
    # Triton picks its interpreter at import. Each test then picks the kernels or their twins.
    with mock.patch.dict(os.environ, TRITON_INTERPRET="1"):
        folder = importlib.import_module("mega_adapt.kernels").__path__
        for module in pkgutil.walk_packages(folder, "mega_adapt.kernels."):
            importlib.import_module(module.name)
            if module.name.startswith(
                tuple(f"mega_adapt.kernels.{each}." for each in ("moe", "gemm", "fp8"))
            ):
                sys.modules[module.name].range = run_time_range
    _prepare_the_interpreter_once_per_launch()
    _convert_fp8_as_a_gpu_does()
