"""The two passes of an optimizer step. Neither makes the host wait.

Scripts offload, reload and replace an optimizer's tensors between steps. So a pass is given its
tensors anew at each step, and checks them in full whenever an address has changed.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ...kernels.optimizer.table import TYPES, Coefficients, Column, Table
from .._device import kernels_for, lacks_kernels

PLAIN = (Tensor, torch.nn.Parameter)
MOMENT_TYPES = torch.float32, torch.bfloat16


class _Pass:
    """`unsupported` must have accepted these very tensors before `run` gets them."""

    _types: tuple[tuple[torch.dtype, ...], ...]  # what each column may hold

    def __init__(self, lengths: Sequence[int], labels: Sequence[int]) -> None:
        self._lengths, self._labels = lengths, labels
        self._addresses: list[int] | None = None
        self._reason: str | None = None
        self._table: Table | None = None

    def unsupported(self, *columns: Column) -> str | None:
        """Why the kernel cannot take these tensors, if it cannot."""
        tensors = [tensor for column in columns for tensor in column.tensors if tensor is not None]
        addresses = list(map(Tensor.data_ptr, tensors))
        if addresses != self._addresses:
            self._addresses, self._reason, self._table = addresses, None, None
            if any(self._lengths):
                device = tensors[0].device
                self._reason = lacks_kernels(tensors[0]) or self._fault(columns, device)
                if self._reason is None:
                    self._table = Table(columns, self._lengths, self._labels, device)
        return self._reason

    def _fault(self, columns: Sequence[Column], device: torch.device) -> str | None:
        for column, types in zip(columns, self._types, strict=True):
            for tensor, start, length in zip(*column, self._lengths, strict=True):
                if tensor is None:
                    continue
                if type(tensor) not in PLAIN:
                    return f"a tensor is a {type(tensor).__name__}"
                if tensor.dtype not in types:
                    return f"a tensor is {tensor.dtype}"
                if tensor.device != device and not (tensor.is_cpu and tensor.is_pinned()):
                    return f"the tensors are on both {device} and {tensor.device}"
                if not tensor.is_contiguous():
                    return "a tensor is not contiguous"
                end = (tensor.storage_offset() + start + length) * tensor.element_size()
                if start + length > tensor.numel() or end > tensor.untyped_storage().nbytes():
                    return "a tensor is too short, or its memory was freed"
        return None


class SumOfSquares(_Pass):
    """Takes gradients. A row labelled 0 adds nothing, unless it is not finite: then it adds NaN."""

    _types = (TYPES,)

    def run(self, gradients: Column) -> Tensor | None:
        if self._table is None:
            return None
        return kernels_for("optimizer", self._table.rows).sum_of_squares(self._table, [gradients])


class Adam(_Pass):
    """Takes gradients, masters, the two moments, and weights that get a rounded copy.

    A master is fp32, or the int16 remainder of a bf16 weight. A row's label is the index of its
    parameter group.
    """

    _types = (TYPES, (torch.float32, torch.int16), MOMENT_TYPES, MOMENT_TYPES, TYPES)

    def run(self, columns: Sequence[Column], groups: Sequence[Coefficients]) -> None:
        for launch in self.launches(columns, groups, 1):
            launch()

    def launches(
        self, columns: Sequence[Column], groups: Sequence[Coefficients], count: int
    ) -> list[Callable[[], None]]:
        """The pass in at most `count` parts, for a caller who has work to put between them."""
        if self._table is None:
            return []
        kernels = kernels_for("optimizer", self._table.rows)
        return list(kernels.adam_launches(self._table, columns, groups, count))


def coefficients(
    *,
    step: float,
    lr: float,
    betas: tuple[float, float],
    eps: float,
    weight_decay: float,
    decoupled: bool,
    gradient_scale: float,
) -> Coefficients:
    """`step` counts from 1. An infinite one gives no bias correction."""
    beta1, beta2 = betas
    return Coefficients(
        gradient_scale=gradient_scale,
        l2=0.0 if decoupled else weight_decay,
        decay=lr * weight_decay if decoupled else 0.0,
        one_minus_beta1=1 - beta1,
        beta2=beta2,
        one_minus_beta2=1 - beta2,
        step_size=lr / (1 - beta1**step),
        root_correction=(1 - beta2**step) ** -0.5,
        eps=eps,
    )
