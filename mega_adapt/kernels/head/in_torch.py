"""The head's kernels in plain torch, for CPU tensors. The Triton files describe them."""

from typing import Any

from torch import Tensor

from ..loss import in_torch as loss
from ..loss.options import TOTAL, Options


def _logits(hidden: Tensor, weight: Tensor, options: Options) -> Tensor:
    return hidden.float() @ weight.float().t() if options.unrounded else hidden @ weight.t()


def statistics(
    hidden: Tensor,
    weight: Tensor,
    target: Tensor,
    temperature: Tensor | None,
    options: Options,
    out: Tensor | None,
    exponentials: bool,
) -> tuple[Tensor, Tensor]:
    logits = _logits(hidden, weight, options)
    found = loss.shard_statistics(logits, target, temperature, out, options)
    return found, found


def gradient(
    hidden: Tensor, weight: Tensor, per_token: tuple[Any, ...], options: Options, out: Tensor
) -> Tensor:
    logits = _logits(hidden, weight, options)
    return out.copy_(loss.gradient(logits, per_token, options, overwrite=True))


def factors(
    hidden: Tensor,
    weight: Tensor,
    target: Tensor,
    normalizer: Tensor,
    samples: Tensor,
    options: Options,
    exponentials: Tensor,
) -> Tensor:
    """This twin stored the logits. It leaves only the division by the total to the factors."""
    totals = normalizer[:, TOTAL].nan_to_num(1.0)
    loss.gradient(exponentials, (target, None, normalizer, totals, None), options, overwrite=True)
    return 1 / totals
