"""The cross-entropy as a module with flash-attn's arguments."""

import torch
import torch.distributed as dist
from torch import Tensor

from ...kernels.loss.options import PEAK, TOTAL
from .autograd import differentiable_loss
from .checks import check_tensors, checked_options

_REDUCTIONS = ("mean", "sum", "none")


class CrossEntropyLoss(torch.nn.Module):
    """`cross_entropy` with a reduction. `lse_square_scale` is its `z_loss`.

    "mean" averages over the tokens that are not ignored, and is 0 if there are none. With
    `return_z_loss`, a call also returns the z-loss part of the loss, which has no gradient.
    """

    def __init__(
        self,
        ignore_index: int = -100,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
        logit_scale: float = 1.0,
        lse_square_scale: float = 0.0,
        inplace_backward: bool = False,
        process_group: dist.ProcessGroup | None = None,
        return_z_loss: bool = False,
    ) -> None:
        super().__init__()
        self.ignore_index = ignore_index
        self.reduction = str(reduction).strip().lower()
        self.label_smoothing = label_smoothing
        self.logit_scale = logit_scale
        self.lse_square_scale = lse_square_scale
        self.inplace_backward = inplace_backward
        self.process_group = process_group
        self.return_z_loss = return_z_loss
        if self.reduction not in _REDUCTIONS:
            raise ValueError(f"reduction must be one of {_REDUCTIONS}, not {reduction!r}.")

    def forward(
        self,
        input: Tensor,
        target: Tensor,
        precomputed_lse: Tensor | None = None,
        process_group: dist.ProcessGroup | None = None,
    ) -> Tensor | tuple[Tensor, Tensor]:
        """`process_group` overrides the constructor's. `precomputed_lse` is accepted and unused."""
        if precomputed_lse is not None and not isinstance(precomputed_lse, Tensor):
            raise TypeError("The third argument is precomputed_lse; pass process_group by keyword.")
        group = self.process_group if process_group is None else process_group
        check_tensors(input, target)
        terms = self.label_smoothing, self.logit_scale, None, self.lse_square_scale
        options, group = checked_options(input.shape[-1], group, self.ignore_index, *terms, None)
        arguments = input, target, None, options, group, bool(self.inplace_backward)
        if not self.return_z_loss:
            return self._reduce(differentiable_loss(*arguments), target)
        loss, normalizer = differentiable_loss(*arguments, with_normalizer=True)
        logsumexp = normalizer[..., PEAK] + normalizer[..., TOTAL].log()
        z_loss = (self.lse_square_scale * logsumexp**2).where(target != self.ignore_index, 0.0)
        return self._reduce(loss, target), self._reduce(z_loss, target)

    def _reduce(self, per_token: Tensor, target: Tensor) -> Tensor:
        if self.reduction == "none":
            return per_token
        if self.reduction == "sum":
            return per_token.sum()
        return per_token.sum() / (target != self.ignore_index).sum().clamp(min=1)
