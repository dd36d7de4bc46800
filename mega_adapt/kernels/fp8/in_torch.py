"""The twins of in_triton.py, in plain torch. They round to the same 8 bits, and sum in fp32."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..activation import in_torch as activations
from ..moe import in_torch as experts
from ..moe.options import Matrices, Sorting
from ..norm import in_torch as norms
from .options import BLOCK, Casts, Operand, Scaling, Source, bands_of, blocks


def cast(
    source: Source, scaling: Scaling, rowwise: bool, columnwise: bool, measures: Any = None
) -> Casts:
    matrix, sorting = _matrix_of(source), source.sorting
    if sorting is None:
        return _cast([matrix], bands_of(source), scaling, (rowwise, columnwise), False)
    groups = [matrix[rows] for rows, _ in _spans(sorting) if rows.start < rows.stop]
    return _cast(groups or [matrix[:0]], bands_of(source), scaling, (rowwise, columnwise), False)


def cast_weights(weights: Sequence[Tensor], scaling: Scaling, earlier: Casts | None) -> Casts:
    return _cast(weights, len(weights) * blocks(len(weights[0])), scaling, (True, True), True)


def gemm(a: Operand, b: Operand, out: Tensor, scaling: Scaling, add: bool, is_fast: bool) -> None:
    product = (dequantized(a) @ dequantized(b).t())[: out.size(0), : out.size(1)]
    out.copy_(out + product if add else product)


def grouped_gemm(
    rows: Operand, weights: Operand, sorting: Sorting, forward: bool, biases: Any, out: Tensor
) -> None:
    left = dequantized(rows)
    matrices = dequantized(weights).chunk(len(sorting.counts), 0 if forward else 1)
    for expert, (span, padded) in enumerate(_spans(sorting)):
        product = (left[padded] @ matrices[expert].t())[:, : out.size(1)]
        out[span] = product if biases is None else product + biases[expert]
    out[sorting.offsets[-1] :] = 0


def weight_gradients(
    gradients: Operand, inputs: Operand, sorting: Sorting, totals: Matrices, add: bool
) -> None:
    left, right = dequantized(gradients), dequantized(inputs)
    for total, (_, padded) in zip(totals, _spans(sorting), strict=True):
        if total is not None:
            product = left[: total.size(0), padded] @ right[: total.size(1), padded].t()
            total.copy_(total + product if add else product)


def dequantized(operand: Operand) -> Tensor:
    (rows, columns), scales = operand.values.shape, operand.scales
    if operand.is_weight:
        scales = scales[:, : columns // BLOCK].repeat_interleave(BLOCK, 0)
    else:
        scales = F.pad(scales, (0, rows - scales.size(1))).t()
    return operand.values.float() * scales.repeat_interleave(BLOCK, 1)


def _matrix_of(source: Source) -> Any:
    x, sorting = source.x.float(), source.sorting
    if source.norm and source.gain is not None:
        return norms.norm(x, source.gain, source.bias, source.norm)
    if source.activation and source.upstream is None:
        return activations.activate(x, source.bias, source.activation)
    if source.activation and source.upstream is not None:
        backward = activations.activate_backward
        return backward(source.x, source.bias, source.upstream, source.activation, False)[0]
    if sorting and source.gathers:
        return experts.gather(x, sorting.slot_of_row, sorting.row_of_slot)
    return x


def _spans(sorting: Sorting) -> Iterator[tuple[slice, slice]]:
    """Each expert's rows among the sorted ones, and in a cast."""
    first = 0
    for start, end in pairwise(sorting.offsets.tolist()):
        yield slice(start, end), slice(first, first + end - start)
        first += end - start + (start - end) % BLOCK


def _cast(
    groups: Sequence[Tensor], bands: int, scaling: Scaling, ways: tuple[bool, bool], is_weight: bool
) -> Casts:
    width = groups[0].size(1)
    padded = [
        F.pad(each.float(), (0, -width % BLOCK, 0, blocks(len(each)) * BLOCK - len(each)))
        for each in groups
    ]
    sizes = [each.abs().nan_to_num(0, torch.inf) for each in padded]  # a NaN has no say in a scale
    if not scaling.by_block:
        sizes = [each.amax().expand_as(each) for each in sizes]
    matrix, size = (
        F.pad(whole := torch.cat(each), (0, 0, 0, bands * BLOCK - len(whole)))
        for each in (padded, sizes)
    )
    return Casts(
        _operand(matrix, size, len(matrix), scaling, is_weight) if ways[0] else None,
        _operand(matrix.t(), size.t(), width, scaling, is_weight) if ways[1] else None,
    )


def _operand(matrix: Tensor, size: Tensor, rows: int, scaling: Scaling, is_weight: bool) -> Operand:
    amax, largest = size.unflatten(1, (-1, BLOCK)).amax(2), torch.finfo(scaling.dtype).max
    if is_weight:
        amax = amax.unflatten(0, (-1, BLOCK)).amax(1).repeat_interleave(BLOCK, 0)
    scale = (torch.full_like(amax, largest) / amax).clamp(max=torch.finfo(torch.float32).max)
    scale = scale.where((amax > 0) & (amax < torch.inf), 1)
    if scaling.power_of_two:
        scale = (scale.view(torch.int32) & -(2**23)).view(torch.float32)
    scaled = matrix * scale.repeat_interleave(BLOCK, 1)
    values = scaled.clamp(-largest, largest).to(scaling.dtype).contiguous()
    if is_weight:
        return Operand(values, F.pad(1 / scale[::BLOCK], (0, -scale.size(1) % 4)), True)
    return Operand(values, (1 / scale[:rows]).t().contiguous())
