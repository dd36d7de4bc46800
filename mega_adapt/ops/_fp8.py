"""An fp8 recipe, and the casts of weights, which are kept for as long as their values hold."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from ..kernels.fp8 import cublas
from ..kernels.fp8.options import Casts, Scaling
from ._device import HAS_TRITON, kernels_for


class Recipe(NamedTuple):
    forward: Scaling  # of inputs and weights
    backward: Scaling  # of gradients


def recipe_of(hybrid: bool, by_block: bool, power_of_two: bool) -> Recipe:
    types = torch.float8_e4m3fn, torch.float8_e5m2 if hybrid else torch.float8_e4m3fn
    return Recipe(*(Scaling(dtype, by_block, power_of_two) for dtype in types))


@functools.cache
def why_not_on_this_gpu(by_block: bool) -> str | None:
    if not torch.cuda.is_available():
        return None
    capability, name = torch.cuda.get_device_capability(), torch.cuda.get_device_name()
    if torch.version.hip or capability < (8, 9) or not HAS_TRITON:
        return f"it needs Triton, and an NVIDIA GPU from Ada or Hopper on; this is {name}"
    if by_block and (capability[0] != 9 or cublas.version() < cublas.FIRST_WITH_BLOCKS):
        return (
            f"scales by block need a Hopper GPU and a torch for CUDA 12.9 or later; this is {name} "
            f"with CUDA {torch.version.cuda}. Use the recipe tensorwise"
        )
    return None


def refuse_a_second_derivative() -> None:
    if torch.is_grad_enabled():
        raise RuntimeError("An fp8 layer has no second derivative. Turn off fp8 or create_graph.")


class _Kept:
    casts: Casts | None = None
    kind: Any = None
    checks = 0


_kept = WeakIdKeyDictionary()  # type: ignore[no-untyped-call]


class WeightCasts:
    """For one call. Frameworks change weights in ways that leave no trace, so it reads them."""

    def __init__(self, weights: Sequence[Tensor], scaling: Scaling, owner: Tensor) -> None:
        """The casts live as long as `owner`, which is one of the weights or their original."""
        if any(size % 16 for size in weights[0].shape):
            raise ValueError(
                f"fp8 needs widths that are multiples of 16, and on this rank a weight is "
                f"{list(weights[0].shape)}. Change its size, or lower the tensor-parallel size."
            )
        self._scaling, self._kept = scaling, _kept.setdefault(owner, _Kept())
        self._check(weights)

    def of(self, weights: Sequence[Tensor]) -> Any:
        """By backward, another call may have cast other values, such as a reference policy's."""
        if self._kept.checks != self._checks:
            self._check(weights)
        return self._kept.casts

    def _check(self, weights: Sequence[Tensor]) -> None:
        kept, first = self._kept, weights[0]
        kind = len(weights), first.shape, first.device, self._scaling
        # If this is cut short, the fingerprints may be newer than the casts.
        earlier, kept.kind = kept.casts if kept.kind == kind else None, None
        kept.casts = kernels_for("fp8", first).cast_weights(weights, self._scaling, earlier)
        kept.kind, kept.checks = kind, kept.checks + 1
        self._checks = kept.checks
