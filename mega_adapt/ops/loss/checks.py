"""Checks the losses' arguments, and turns their keywords into the kernels' options."""

import functools
import math
import operator
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ...kernels.loss.options import Options
from .._collectives import Group, shard_of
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


def checked_options(width: int, group: Group, *keywords: Any) -> tuple[Options, Group]:
    """From `_options`' arguments after `shards`. A group of one rank comes back as None."""
    shard, shards = shard_of(group)
    group = None if shards == 1 else group
    if not is_dynamo_compiling():
        try:
            return _remembered_options(width, shard, shards, *keywords), group
        except TypeError:  # an option that cannot be hashed, or a mistake that is raised again
            pass
    return _options(width, shard, shards, *keywords), group


def _options(
    width: int,
    shard: int,
    shards: int,
    ignore_index: int,
    label_smoothing: float,
    logit_scale: float,
    softcap: float | None,
    z_loss: float,
    vocab_size: int | None,
) -> Options:
    names = "label_smoothing", "logit_scale", "softcap", "z_loss"
    for name, value in zip(names, (label_smoothing, logit_scale, softcap, z_loss), strict=True):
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
    return Options(
        vocab_size=width * shards if vocab_size is None else operator.index(vocab_size),
        shard_start=width * shard,
        ignore_index=operator.index(ignore_index),
        smoothing=float(label_smoothing) if label_smoothing else None,
        scale=float(logit_scale) if logit_scale != 1 else None,
        softcap=None if softcap is None else float(softcap),
        z_loss=float(z_loss) if z_loss else None,
    )


_remembered_options = functools.lru_cache(typed=True)(_options)


def with_entropy(
    options: Options, temperature: float | Tensor, target: Tensor
) -> tuple[Tensor | None, Options]:
    """The temperature of each token, unless one number serves all and goes into the options."""
    scale, softcap, per_token = options.scale, options.softcap, None
    if isinstance(temperature, Tensor):
        scale, per_token = 1.0 if scale is None else scale, _per_token(temperature, target)
    elif not 0 < temperature < math.inf:
        raise ValueError(f"temperature must be positive and finite, not {temperature}.")
    elif temperature != 1:  # c * tanh(u / c) / t is (c / t) * tanh((u / t) / (c / t))
        scale = float((1.0 if scale is None else scale) / temperature)
        softcap = None if softcap is None else float(softcap / temperature)
    vocabulary = options.vocab_size, options.shard_start, options.ignore_index
    return per_token, Options(*vocabulary, None, scale, softcap, None, True)


def _per_token(temperature: Tensor, target: Tensor) -> Tensor:
    if temperature.requires_grad and torch.is_grad_enabled():
        raise TypeError("temperature must be detached: it gets no gradient. Or divide the logits.")
    if temperature.dim() == target.dim() + 1:  # shaped to divide the logits
        temperature = temperature.squeeze(-1)
    # Fewer dimensions would broadcast too, but one per sequence could pass for one per position.
    fits = all(
        size in (1, full) for size, full in zip(temperature.shape, target.shape, strict=False)
    )
    if not fits or temperature.dim() not in (0, target.dim()):
        raise ValueError(
            f"temperature must be a number or have the tokens' shape, {list(target.shape)}, with "
            f"1 for a dimension that shares it; got {list(temperature.shape)}."
        )
    return target.new_empty(target.shape, dtype=torch.float32).copy_(temperature)
