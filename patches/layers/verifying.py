"""The `verify` setting: a kernel runs once more on a copy of its inputs, and so does torch."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..._engine import Record, settings, verification
from ...ops._difference import norm_difference, tolerance


def check(
    record: Record,
    ours: Callable[..., Any],
    in_torch: Callable[..., Any],
    tensors: Sequence[Tensor | None],
    *options: Any,
    **keywords: Any,
) -> None:
    """Both take the tensors, then the options. torch's gradients are autograd's own."""
    if not (settings.current.verify and verification.is_due(record, record)):
        return
    # Saved tensors must reach no hook: a checkpoint counts them, and its second pass is not due.
    unhooked = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor)
    with torch.inference_mode(False), torch.enable_grad(), unhooked:
        found, wanted = (
            _differentiate(functools.partial(function, **keywords), tensors, options)
            for function in (ours, in_torch)
        )
    limit = max(tolerance(tensor.dtype) for tensor in tensors if tensor is not None)
    for what, results, references in zip(("results", "gradients"), found, wanted, strict=True):
        for result, reference in zip(results, references, strict=True):
            difference = norm_difference(result.float(), reference.float()).item()
            verification.judge(record, what, difference, limit)


def _differentiate(
    function: Callable[..., Any], tensors: Sequence[Tensor | None], options: tuple[Any, ...]
) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
    copies = [None if each is None else each.detach().clone().requires_grad_() for each in tensors]
    results = function(*copies, *options)
    results = results if isinstance(results, tuple) else (results,)
    draw = torch.Generator(results[0].device).manual_seed(
        0
    )  # training's generators stay as they are
    upstream = [each.new_empty(each.shape).normal_(generator=draw) for each in results]
    leaves = [each for each in copies if each is not None]
    return [each.detach() for each in results], torch.autograd.grad(results, leaves, upstream)
