"""The `verify` setting: which calls are compared with stock, how, and what that found.

A feature asks `is_due`, and then gives `compare` its function and a reference. Where that does not
fit, as when the reference needs collectives, it gives `judge` a difference of its own.
"""

import logging
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..._engine import PatchError, Record, settings
from ...ops._collectives import Group, shard_of
from .difference import norm_difference, tolerance


def is_due(record: Record, subject: object = None) -> bool:
    """Counts a call, and says whether to compare it.

    Stock's collectives need all ranks that share `subject`, so each subject has its own count.
    """
    if not settings.current.verify:
        return False
    if torch.compiler.is_compiling():
        record.note("not verified under torch.compile")
        return False
    findings, subject = record.findings, record if subject is None else subject
    calls = findings.calls.get(subject, 0)
    if calls >= settings.current.verify:
        _tell(record)
        return False
    if torch.cuda.is_available() and torch.cuda.is_current_stream_capturing():
        record.note("not verified inside a CUDA graph")
        return False
    findings.calls[subject] = calls + 1
    return True


def judge(
    record: Record, what: str, difference: Tensor | float, limit: float, group: Group = None
) -> None:
    """Records a relative difference. If it is too large, it stops every rank of the group."""
    difference = largest_in(group, difference)
    largest = record.findings.largest
    largest[what] = max(largest.get(what, 0.0), difference)
    if difference > limit:
        feature, name = record.feature.name, record.patch.name
        raise PatchError(
            f"mega_adapt's verify stopped the run: the {what} of {name} differ from stock's by "
            f"{difference:.2g}, and the tolerance is {limit:.2g}. To train without that "
            f"feature, set MEGA_ADAPT_DISABLE={feature}."
        )


def largest_in(group: Group, difference: Tensor | float) -> float:
    if shard_of(group)[1] > 1:
        dist.all_reduce(difference, dist.ReduceOp.MAX, group)
    return float(difference)


def compare(
    record: Record,
    ours: Callable[..., Any],
    reference: Callable[..., Any],
    tensors: Sequence[Tensor | None],
    what: tuple[str, str] = ("results", "gradients"),
    cancelling: bool = False,
    at_least: float = 0,
) -> None:
    """Runs and differentiates both on copies of the tensors. Neither may make a collective.

    With `cancelling`, one tensor's gradient may be all rounding, so they are judged as one vector.
    The tolerance is that of the tensors' types, and `at_least`.
    """
    # Saved tensors must reach no hook: a checkpoint counts them, and its second pass is not due.
    unhooked = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor)
    with torch.inference_mode(False), torch.enable_grad(), unhooked:
        found, wanted = _differentiate(ours, tensors), _differentiate(reference, tensors)
    limit = max(tolerance(each.dtype) for each in (*tensors, *found[0]) if each is not None)
    limit = max(limit, at_least)
    for pair in zip(found[0], wanted[0], strict=True):
        judge(record, what[0], norm_difference(*pair), limit)
    gradients = found[1], wanted[1]
    if cancelling:
        joined = [[torch.cat([each.flatten() for each in side])] for side in gradients]
        gradients, limit = (joined[0], joined[1]), 4 * limit
    for pair in zip(*gradients, strict=True):
        judge(record, what[1], norm_difference(*pair), limit)


def _differentiate(
    function: Callable[..., Any], tensors: Sequence[Tensor | None]
) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
    copies = [None if each is None else each.detach().clone().requires_grad_() for each in tensors]
    results = function(*copies)
    results = results if isinstance(results, tuple) else (results,)
    draw = torch.Generator(results[0].device).manual_seed(0)  # training's stay as they are
    # Exact in either 16-bit type, so that a wider reference gets the very same gradient.
    drawn = (
        y.new_empty(y.shape, dtype=torch.int8).random_(-64, 65, generator=draw) for y in results
    )
    upstream = [each.to(y.dtype).div_(32) for each, y in zip(drawn, results, strict=True)]
    leaves = [each for each in copies if each is not None]
    return [each.detach() for each in results], torch.autograd.grad(results, leaves, upstream)


def corrected(record: Record, fault: str) -> None:
    if fault not in record.findings.corrections:
        record.findings.corrections.append(fault)


def _tell(record: Record) -> None:
    findings = record.findings
    if findings.told or not findings.largest:
        return
    findings.told = True
    # Only the last stage has a loss.
    if not dist.is_initialized() or dist.get_rank() in (0, dist.get_world_size() - 1):
        logging.getLogger("mega_adapt").warning(
            "mega_adapt verified %s: %s", record.patch.name, findings.summary()
        )
