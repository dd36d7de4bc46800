"""How far a result is from a reference, for the `verify` setting."""

import math

import torch
from torch import Tensor

# Compared at a time, so that verifying needs little memory beyond its copy of the inputs.
PIECE = 2**24


def tolerance(dtype: torch.dtype) -> float:
    """fp32 sums in another order, and a rounding to `dtype` on each side."""
    return 1e-4 + 2 * torch.finfo(dtype).eps


def difference(ours: Tensor, reference: Tensor, floor: Tensor | float) -> Tensor:
    """The largest |ours - reference| / (|reference| + floor). Two non-finite values agree."""
    limits = torch.finfo(ours.dtype)
    # One side may overflow where the other rounds to the largest finite value.
    found, wanted = (t.detach().float().clamp(limits.min, limits.max) for t in (ours, reference))
    ratios = (found - wanted).abs_() / (wanted.abs() + floor + limits.smallest_normal)
    ratios = ratios.nan_to_num_(math.inf, math.inf).where(ours.isfinite() | reference.isfinite(), 0)
    return ratios.max() if ratios.numel() else ratios.new_zeros(())


def sum_difference(ours: Tensor, reference: Tensor) -> float:
    """For sums, whose terms may cancel: each error counts against the largest entry."""
    if not ours.numel():
        return 0.0
    pieces = list(zip(ours.flatten().split(PIECE), reference.flatten().split(PIECE), strict=True))
    floor = max(wanted.nan_to_num(0, 0, 0).abs().max().item() for _, wanted in pieces)
    return max(difference(found, wanted, floor).item() for found, wanted in pieces)


def norm_difference(ours: Tensor, reference: Tensor, floor: Tensor | float = 0) -> Tensor:
    """For results of GEMMs, whose single entries move with the shape of the GEMM.

    Two results that both overflow agree.
    """
    ours, reference = ours.float(), reference.float()
    if not (ours.isfinite().all() or reference.isfinite().all()):
        return reference.new_zeros(())
    size = (reference.norm() + floor).clamp(min=torch.finfo(reference.dtype).smallest_normal)
    return ((ours - reference).norm() / size).nan_to_num(math.inf, math.inf)
