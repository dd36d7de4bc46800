"""The projection with the loss in its epilogue, and the rule for when it replaces cuBLAS's.

The two make the same collectives, so ranks need not choose alike.
"""

import functools
import importlib
import math
from typing import Any, cast

import torch
from torch import Tensor

from ...kernels.hardware import is_hopper
from .._device import HAS_TRITON, kernels_for
from ..linear.wgrad import add_weight_gradient
from ..loss import rows as loss
from .chunks import ALL, even_size
from .projection import Head, Keep, Projection, Rows, select

# From measurements on an H100. The passes that fusing saves are a smaller share of a larger hidden
# size, and each call and chunk must outlast the host's longer work. Scaling the hidden states and
# their gradient is cheap only beside a much wider vocabulary.
_LARGEST_HIDDEN_SIZE = 4096
_FEWEST_LOGITS, _FEWEST_IN_A_CHUNK = 2**29, 2**27
_FEWEST_COLUMNS_PER_HIDDEN = 16


@functools.cache
def _is_tuned_for(device: torch.device) -> bool:
    if device.type != "cuda" or not HAS_TRITON or not is_hopper(device.index):
        return False
    release = tuple(map(int, importlib.import_module("triton").__version__.split(".")[:2]))
    return release >= (3, 6)


def is_faster(tokens: int, chunk: int, weight: Tensor) -> bool:
    width, size = weight.shape
    large = tokens * width >= _FEWEST_LOGITS and chunk * width >= _FEWEST_IN_A_CHUNK
    thin = size <= min(_LARGEST_HIDDEN_SIZE, width // _FEWEST_COLUMNS_PER_HIDDEN)
    return large and thin and _is_tuned_for(weight.device)


def _is_aligned(matrix: Tensor) -> bool:
    return matrix.is_contiguous() and matrix.data_ptr() % 16 == 0


def _can_fuse(weight: Tensor, head: Head) -> bool:
    """TMA moves rows of whole 16 bytes. A soft cap would take the epilogue too long."""
    plain = head.options.softcap is None and head.options.smoothing is None and not head.with_peaks
    whole_rows = all(size % 8 == 0 for size in weight.shape)
    return plain and head.dtype.itemsize == 2 and whole_rows and _is_aligned(weight)


def projection_for(hidden: Tensor, weight: Tensor, tokens: int, head: Head) -> Projection:
    weight = weight.to(head.dtype)
    fused = tokens and is_faster(tokens, head.chunk, weight) and _can_fuse(weight, head)
    return (FusedProjection if fused else Projection)(hidden, weight, head)


class FusedProjection(Projection):
    def __init__(self, hidden: Tensor, weight: Tensor, head: Head) -> None:
        super().__init__(hidden, weight, head)
        if not _is_aligned(self.hidden):
            self.hidden = self.hidden.clone(memory_format=torch.contiguous_format)
        self._kernels = kernels_for("head", self.hidden)
        # fp16 lacks the range for exponentials, and the entropy's gradient is no multiple of them.
        self._may_exponentiate = head.dtype == torch.bfloat16 and not head.options.entropy
        self._exponentiated: tuple[Tensor, Tensor, Tensor] | None = None  # inputs, labels, samples

    def statistics(
        self, inputs: Tensor, labels: Tensor, temperature: Tensor | None, keep: Keep
    ) -> Tensor:
        out = None if keep is Keep.NOTHING else self.space[: len(inputs)]
        exponentials = keep is Keep.ANY_FORM and self._may_exponentiate
        found, samples = self._kernels.statistics(
            inputs, self.weight, labels, temperature, self.head.options, out, exponentials
        )
        self._exponentiated = (inputs, labels, samples) if exponentials else None
        return found

    def factors(self, normalizer: Tensor, rows: Rows) -> Tensor | None:
        if self._exponentiated is None:
            return None
        (inputs, labels, samples), options = self._exponentiated, self.head.options
        mine, space = select(normalizer, rows), self.space[: len(inputs)]
        return self._kernels.factors(inputs, self.weight, labels, mine, samples, options, space)

    def most_rows_again(self) -> int:
        """Their copy and their fp32 gradient may take a quarter of `space`."""
        width, size = self.weight.shape
        return self.head.chunk * max(width // (4 * 3 * size), 1)

    def project_again(self, rows: Rows, per_token: list[Any]) -> None:
        vectors = tuple(None if each is None else each.contiguous() for each in per_token)
        if isinstance(rows, Tensor) and len(rows) > self.head.chunk:
            self._project_in_slabs(rows, vectors)
            return
        inputs = self.inputs(rows)
        out, options = self.space[: len(inputs)], self.head.options
        gradient = self._kernels.gradient(inputs, self.weight, vectors, options, out)
        self.add_gradients(rows, inputs, gradient)

    def _project_in_slabs(self, rows: Tensor, per_token: tuple[Any, ...]) -> None:
        """Many rows on a part of the vocabulary at a time, which is allowed once forward has each
        row's normalizer. The weight's fp32 gradient is then read and written only once for them.
        """
        space, shape = self.space.view(-1), (len(rows), self.hidden.size(1))
        copies, sums, room = space.tensor_split([math.prod(shape), 3 * math.prod(shape)])
        inputs = torch.index_select(self.hidden, 0, rows, out=copies.view(shape))
        of_inputs = sums.view(torch.float32).view(shape).zero_()
        step = even_size(len(self.weight), len(room) // len(rows) // 8 * 8)
        for start in range(0, len(self.weight), step):
            slab, options = self.weight[start : start + step], self.head.options
            options = options._replace(shard_start=options.shard_start + start)
            out = room[: len(rows) * len(slab)].view(len(rows), len(slab))
            gradient = self._kernels.gradient(inputs, slab, per_token, options, out)
            if self.of_weight is not None:  # an earlier chunk made those that are needed
                add_weight_gradient(inputs, gradient, self.of_weight[start : start + step])
            if self.of_hidden is not None:
                add_weight_gradient(slab, gradient.t(), of_inputs)
        if self.of_hidden is not None:
            self.of_hidden.index_copy_(0, rows, inputs.copy_(of_inputs))

    def loss_and_gradient(
        self, inputs: Tensor, labels: Tensor, shares: Tensor
    ) -> tuple[Tensor, Tensor | None]:
        mine = self.statistics(inputs, labels, None, Keep.ANY_FORM)
        losses, normalizer, _ = loss.combine(mine, labels, self.head.options, self.head.group)
        return losses, cast(Tensor, self.factors(normalizer, ALL)).mul_(shares)
