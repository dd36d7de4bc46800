"""Launches the kernels. `spans` is int32 [batch or 1, 2, 3, tokens]: the queries', then the keys'.

`hidden`, if the spans do not say everything, is bool [batch or 1, tokens, tokens] with any strides.
"""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from ..hardware import is_hopper
from ..internals import triton_is_known
from ..launch import Launcher
from . import tiles
from .spans import measure


class Tiling(NamedTuple):
    block: int  # tokens of one program
    step: int  # tokens of the other side in one tile
    warps: int
    stages: int


# By head size, and whether a mask is read from memory, which takes shared memory. The best on an
# H100 mostly let two programs share a multiprocessor: one multiplies while the other exponentiates.
TILINGS = {
    "forward": {
        (64, False): Tiling(64, 128, 4, 2),
        (64, True): Tiling(64, 64, 4, 3),
        (128, False): Tiling(64, 64, 4, 3),
        (128, True): Tiling(128, 64, 8, 3),
    },
    "query_gradient": {
        (64, False): Tiling(64, 64, 4, 3),
        (64, True): Tiling(64, 64, 4, 3),
        (128, False): Tiling(64, 64, 4, 2),
        (128, True): Tiling(128, 64, 8, 3),
    },
    "key_and_value_gradients": {
        (64, False): Tiling(64, 64, 4, 3),
        (64, True): Tiling(64, 64, 4, 3),
        (128, False): Tiling(64, 32, 4, 3),
        (128, True): Tiling(64, 32, 4, 3),
    },
}
_MEASURED_TILE = 32, 128
_measure = Launcher(measure, num_warps=8)


def spans_of(hidden: Tensor) -> Tensor:
    batch, length, _ = hidden.shape
    spans = hidden.new_empty((batch, 2, 3, length), dtype=torch.int32)
    grid = -(-length // _MEASURED_TILE[0]), batch
    for side, mask in enumerate((hidden, hidden.mT)):
        scalars = length, *mask.stride(), spans.stride(0), *_MEASURED_TILE
        _measure(grid, (mask.view(torch.uint8), spans[:, side]), scalars)
    return spans


def forward(
    query: Tensor, key: Tensor, value: Tensor, spans: Tensor, hidden: Tensor | None, scale: float
) -> tuple[Tensor, Tensor]:
    length, batch, heads, _ = query.shape
    output = query.new_empty(query.shape)
    lse = query.new_empty((batch, heads, length), dtype=torch.float32)
    _run("forward", heads, (query, key, value), spans[:, 0], hidden, (output, lse), scale)
    return output, lse


def backward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    spans: Tensor,
    hidden: Tensor | None,
    output: Tensor,
    lse: Tensor,
    upstream: Tensor,
    scale: float,
) -> tuple[Tensor, Tensor, Tensor]:
    inputs, shared = (query, key, value), (lse, upstream.contiguous(), torch.empty_like(lse))
    dq, dk, dv = (tensor.new_empty(tensor.shape) for tensor in inputs)
    heads, groups = query.size(2), key.size(2)
    _run("query_gradient", heads, inputs, spans[:, 0], hidden, (output, *shared, dq), scale)
    _run("key_and_value_gradients", groups, inputs, spans[:, 1], hidden, (*shared, dk, dv), scale)
    return dq, dk, dv


def _run(
    kernel: str,
    own_heads: int,
    inputs: tuple[Tensor, Tensor, Tensor],
    spans: Tensor,
    hidden: Tensor | None,
    others: tuple[Tensor, ...],
    scale: float,
) -> None:
    query, key, value = inputs
    length, batch, heads, size = query.shape
    tiling = TILINGS[kernel][size, hidden is not None]
    strides = *query.stride()[:3], *key.stride()[:3], *value.stride()[:3], _batch_stride(spans)
    mask_strides = (0, 0, 0) if hidden is None else (_batch_stride(hidden), *hidden.stride()[1:])
    matrices: list[Any] = [*inputs, *others]
    if by_tma := hidden is None and _suit_tma(matrices):
        # A program owns a block of the side whose gradient it writes, and steps through the other.
        of_keys = kernel == "key_and_value_gradients"
        for index, each in enumerate(matrices):
            if each.dim() == 4:
                is_key = index in (1, 2) or (of_keys and index >= len(matrices) - 2)
                rows = tiling.block if is_key == of_keys else tiling.step
                by_head = each.permute(
                    1, 2, 0, 3
                )  # Triton drops only a block's leading ones for free
                matrices[index] = TensorDescriptor.from_tensor(by_head, [1, 1, rows, size])
    constants = heads // key.size(2), size, tiling.block, tiling.step, by_tma
    _launcher(kernel, tiling)(
        (batch * own_heads, -(-length // tiling.block)),
        (spans, None if hidden is None else hidden.view(torch.uint8), *matrices),
        (*strides, *mask_strides, length, heads, scale, *constants),
    )


def _suit_tma(tensors: list[Tensor]) -> bool:
    """It moves rows of whole 16 bytes."""
    rows = [each for each in tensors if each.dim() == 4]
    steps = (step * each.itemsize for each in rows for step in each.stride()[:3])
    is_aligned = all(each and not each % 16 for each in (*steps, *map(Tensor.data_ptr, rows)))
    return is_aligned and is_hopper(rows[0].get_device()) and triton_is_known()


def _batch_stride(tensor: Tensor) -> int:
    return 0 if len(tensor) == 1 else tensor.stride(0)


@functools.cache
def _launcher(kernel: str, tiling: Tiling) -> Any:
    return Launcher(getattr(tiles, kernel), num_warps=tiling.warps, num_stages=tiling.stages)
