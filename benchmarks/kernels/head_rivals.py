"""The fused heads to compare. Each maps hidden states, a weight and labels to their losses."""

import importlib
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import mega_adapt
from torch import Tensor

CHUNKED_MIB = 1024


class Head(NamedTuple):
    losses: Callable[[Tensor, Tensor, Tensor], Tensor]  # per token, or their mean
    budget_mib: float | None = CHUNKED_MIB
    masked: bool = False  # every other stretch of labels is -100
    scoring: bool = False  # forward alone, without gradients
    on_cublas: bool = False  # even where the head would choose its own GEMM


def _mean(*tensors: Tensor) -> Tensor:
    return mega_adapt.ops.linear_cross_entropy(*tensors, reduction="mean")


def _from_log_probs(function: Callable[..., Any]) -> Callable[..., Tensor]:
    def losses(*tensors: Tensor) -> Tensor:
        log_probs, entropy = function(*tensors)
        return 0 * entropy - log_probs  # so that backward differentiates both

    return losses


def _scored(*tensors: Tensor) -> Tensor:
    return -mega_adapt.ops.linear_log_probs_and_entropy(*tensors)[0]


def ours() -> dict[str, Head]:
    per_token = mega_adapt.ops.linear_cross_entropy
    return {
        "within the budget": Head(per_token, None),
        "weights known": Head(_mean),
        "any upstream": Head(per_token),
        "any upstream, with entropy": Head(
            _from_log_probs(mega_adapt.ops.linear_log_probs_and_entropy)
        ),
        "weights known, half the budget": Head(_mean, CHUNKED_MIB / 2),
        "any upstream, half the budget": Head(per_token, CHUNKED_MIB / 2),
        "weights known, half masked": Head(_mean, masked=True),
        "any upstream, half masked": Head(per_token, masked=True),
        "weights known, on cuBLAS": Head(_mean, on_cublas=True),
        "any upstream, on cuBLAS": Head(per_token, on_cublas=True),
        "scoring": Head(per_token, scoring=True),
        "scoring, with entropy": Head(_scored, scoring=True),
    }


def _liger() -> Head:
    module = importlib.import_module("liger_kernel.ops.fused_linear_cross_entropy")
    return Head(lambda *tensors: module.LigerFusedLinearCrossEntropyFunction.apply(*tensors)[0])


def _verl_in_torch() -> Head:
    module = importlib.import_module("verl.utils.experimental.torch_functional")
    return Head(_from_log_probs(module.FusedLinearForPPO()))


def _verl_in_triton() -> Head:
    module = importlib.import_module("verl.utils.kernel.linear_cross_entropy")
    return Head(_from_log_probs(module.linear_cross_entropy))


def _cut_cross_entropy() -> Head:
    loss = importlib.import_module("cut_cross_entropy").linear_cross_entropy
    # Its default drops the gradients of small probabilities.
    return Head(lambda *tensors: loss(*tensors, reduction="none", filter_eps=None))


def peers(folder: Path | None) -> dict[str, Head]:
    mega_adapt.configure(disable="rl")  # or verl's heads would be ours
    if folder:
        sys.path.append(str(folder))
    loaders = {
        "Liger": _liger,
        "verl, torch": _verl_in_torch,
        "verl, Triton": _verl_in_triton,
        "cut-cross-entropy": _cut_cross_entropy,
    }
    found = {}
    for name, load in loaders.items():
        try:
            found[name] = load()
        except ImportError as error:
            print(f"{name} is left out: {error}")
    return found
