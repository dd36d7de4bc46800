"""Checks the losses' arguments, and turns their keywords into a formula."""

import functools
import math
import operator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ...kernels.loss.formula import Formula
from .._device import FLOAT_TYPES

_LABEL_TYPES = (torch.int64, torch.int32)


def check_float(name: str, tensor: Tensor) -> None:
    if not isinstance(tensor, Tensor) or tensor.dtype not in FLOAT_TYPES:
        found = getattr(tensor, "dtype", type(tensor))
        raise TypeError(f"{name} must be a float32, float16 or bfloat16 tensor, not {found}.")


def check_labels(target: Tensor) -> None:
    if not isinstance(target, Tensor) or target.dtype not in _LABEL_TYPES:
        found = getattr(target, "dtype", type(target))
        raise TypeError(f"target must be an int64 or int32 tensor of labels, not {found}.")


def check_tensors(logits: Tensor, target: Tensor) -> None:
    usual = type(logits) is type(target) is Tensor and target.dtype is torch.int64
    if not (usual and logits.dtype in FLOAT_TYPES):
        check_float("logits", logits)
        check_labels(target)
    shape = logits.shape
    if not shape or shape[-1] == 0 or target.shape != shape[:-1]:
        raise ValueError(
            "logits must have shape [..., vocabulary] and target the same shape without the "
            f"vocabulary; got {list(logits.shape)} and {list(target.shape)}."
        )
    if target.device != logits.device:
        raise ValueError(
            f"logits are on {logits.device} and target is on {target.device}; move the target."
        )


def refuse_second_derivative() -> None:
    """For the start of a backward."""
    if torch.is_grad_enabled() and not torch.compiler.is_compiling():
        raise RuntimeError("mega_adapt's losses have no second derivative; drop create_graph=True.")


def shard_of(group: dist.ProcessGroup | None) -> tuple[int, int]:
    """This rank's shard and the number of shards."""
    if group is None:
        return 0, 1
    if isinstance(group, int):  # what new_group returns to the ranks left out
        raise ValueError("group must be a process group that this rank belongs to.")
    return group.rank(), group.size()


def sharing(group: dist.ProcessGroup | None) -> dist.ProcessGroup | None:
    """The group, unless it is this rank alone."""
    return None if group is None or group.size() == 1 else group


def checked_formula(width: int, group: dist.ProcessGroup | None, *options: Any) -> Formula:
    """The options are `_formula`'s, from `ignore_index` on."""
    shard = shard_of(group)
    if not is_dynamo_compiling():
        try:
            return _remembered_formula(width, *shard, *options)
        except TypeError:  # an option that cannot be hashed, or a mistake that is raised again
            pass
    return _formula(width, *shard, *options)


def _formula(
    width: int,
    shard: int,
    shards: int,
    ignore_index: int,
    label_smoothing: float,
    logit_scale: float,
    softcap: float | None,
    z_loss: float,
    vocab_size: int | None,
) -> Formula:
    for name, value in (
        ("label_smoothing", label_smoothing),
        ("logit_scale", logit_scale),
        ("softcap", softcap),
        ("z_loss", z_loss),
    ):
        if issubclass(type(value), Tensor):
            raise TypeError(f"{name} must be a Python number: a tensor would get no gradient.")
    if not 0 <= label_smoothing <= 1:
        raise ValueError(f"label_smoothing must be between 0 and 1, not {label_smoothing}.")
    if not 0 < logit_scale < math.inf:
        raise ValueError(f"logit_scale must be positive and finite, not {logit_scale}.")
    if softcap is not None and not 0 < softcap < math.inf:
        raise ValueError(f"softcap must be positive and finite, or None, not {softcap}.")
    if not 0 <= z_loss < math.inf:
        raise ValueError(f"z_loss must be finite and not negative, not {z_loss}.")
    if vocab_size is not None and not 0 < vocab_size <= width * shards:
        raise ValueError(
            f"vocab_size must be between 1 and the {width * shards} columns that {shards} "
            f"shard(s) of {width} hold, not {vocab_size}. Sharded logits need their group."
        )
    return Formula(
        vocab_size=width * shards if vocab_size is None else operator.index(vocab_size),
        shard_start=width * shard,
        ignore_index=operator.index(ignore_index),
        smoothing=float(label_smoothing) if label_smoothing else None,
        scale=float(logit_scale) if logit_scale != 1 else None,
        softcap=None if softcap is None else float(softcap),
        z_loss=float(z_loss) if z_loss else None,
    )


_remembered_formula = functools.lru_cache(typed=True)(_formula)


def with_entropy(formula: Formula, temperature: float) -> Formula:
    """The temperature comes last: c * tanh(u / c) / t is (c / t) * tanh((u / t) / (c / t))."""
    if issubclass(type(temperature), Tensor):
        raise TypeError("temperature must be a Python number: a tensor would get no gradient.")
    if not 0 < temperature < math.inf:
        raise ValueError(f"temperature must be positive and finite, not {temperature}.")
    scale, softcap = formula.scale, formula.softcap
    if temperature != 1:
        scale = float((1.0 if scale is None else scale) / temperature)
        softcap = None if softcap is None else float(softcap / temperature)
    vocabulary = formula.vocab_size, formula.shard_start, formula.ignore_index
    return Formula(*vocabulary, None, scale, softcap, None, True)
