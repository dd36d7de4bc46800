"""Megatron's CUDA graphs need a random generator whose state lies on the GPU."""

import inspect
from collections.abc import Callable
from typing import Any

import torch

from ..._engine import Record
from .._megatron.modes import megatron


def with_a_graphable_tracker(original: Callable[..., Any], record: Record) -> Callable[..., Any]:
    """A script asks for Transformer Engine's to get one. Megatron has its own, by another flag."""

    signature = inspect.signature(original)

    def model_parallel_cuda_manual_seed(*args: Any, **kwargs: Any) -> Any:
        given = signature.bind(*args, **kwargs).arguments
        lacking = given.get("te_rng_tracker") and not megatron("tensor_parallel.random").HAVE_TE
        if lacking and torch.empty(0, device="cuda").is_cuda and record.takes():
            given["use_cudagraphable_rng"] = True
        return original(**given)

    return model_parallel_cuda_manual_seed
