"""What the tests run on. Importing this prepares the process, and must precede Triton."""

import importlib.util
import os
import pkgutil
from pathlib import Path
from unittest import mock

# Counts GPUs without initialising CUDA, which a forked rank could not inherit.
os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")

import mega_adapt
import torch

ROOT = Path(__file__).resolve().parent.parent
ON_GPU = torch.cuda.is_available()
DEVICE = "cuda" if ON_GPU else "cpu"
HAS_TE = ON_GPU and importlib.util.find_spec("transformer_engine") is not None

if not ON_GPU:
    mega_adapt.configure(cpu=True)
    # Triton picks its interpreter at import. Each test then picks the kernels or their twins.
    with mock.patch.dict(os.environ, TRITON_INTERPRET="1"):
        folder = importlib.import_module("mega_adapt.kernels").__path__
        for module in pkgutil.walk_packages(folder, "mega_adapt.kernels."):
            importlib.import_module(module.name)
