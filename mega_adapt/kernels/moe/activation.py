"""The experts' activations, whose formula is in options.Activation.

Forward is a part of the first GEMM. Backward is a pass of its own, which is no slower. It reads
`preact` and `d_postact`, and writes `d_preact`, and `postact` again for a weight gradient.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..activation.in_triton import value_and_slope
from ..activation.options import Activation
from ..gemm.tiles import pieces_of, wrapped
from ..launch import Launcher
from .options import Sorting

_BLOCK_M, _BLOCK_N = 4, 256


@triton.jit
def _function(a: tl.tensor, FUNCTION: tl.constexpr) -> tl.tuple:
    if FUNCTION == "quick_gelu":
        value, slope = value_and_slope(1.702 * a, "silu")
        value *= 1 / 1.702
    elif FUNCTION == "relu":
        value, slope = tl.where(a <= 0, 0.0, a), tl.where(a <= 0, 0.0, 1.0)
    elif FUNCTION == "squared_relu":
        positive = tl.where(a <= 0, 0.0, a)
        value, slope = positive * positive, 2 * positive
    else:
        value, slope = value_and_slope(a, FUNCTION)
    return value, slope


@triton.jit
def activate(
    a: tl.tensor,
    b: tl.tensor,
    FUNCTION: tl.constexpr,
    GATED: tl.constexpr,
    CLAMP: tl.constexpr,
    OFFSET: tl.constexpr,
) -> tl.tuple:
    """The value, and its slopes along a and b. A NaN stays one, for the NaN check to find."""
    if not GATED:
        value, along_a = _function(a, FUNCTION)
        along_b = along_a  # unused
    elif CLAMP is None:
        along_b, slope = _function(a, FUNCTION)
        linear = b if OFFSET == 0 else b + OFFSET
        value, along_a = along_b * linear, slope * linear
    else:
        gate, slope = _function(tl.where(a > CLAMP, CLAMP, a), FUNCTION)
        linear = tl.where(b > CLAMP, CLAMP, tl.where(b < -CLAMP, -CLAMP, b)) + OFFSET
        value, along_a = gate * linear, tl.where(a > CLAMP, 0.0, slope * linear)
        along_b = tl.where(tl.abs(b) > CLAMP, 0.0, gate)
    return value, along_a, along_b


@triton.jit
def store_activated(
    total: tl.tensor,  # a tile of the first GEMM: the gate's columns, and then their partners
    cell: tl.tensor,
    first_column: tl.tensor,
    weights: tl.tensor,
    slot_of_row: tl.tensor,
    biases: tl.tensor,
    postact: tl.tensor,
    preact: tl.tensor,  # None keeps nothing for backward
    WIDTH: tl.constexpr,
    BLOCK_N: tl.constexpr,
    FUNCTION: tl.constexpr,
    GATED: tl.constexpr,
    CLAMP: tl.constexpr,
    OFFSET: tl.constexpr,
) -> None:
    parts: tl.constexpr = 2 if GATED else 1
    if biases is not None:
        place = lanes_of(first_column, WIDTH, BLOCK_N, parts)
        total += tl.load(biases + tl.load(cell) * (parts * WIDTH) + place)[None, :]
    pieces = pieces_of(total.to(postact.dtype.element_ty), 2 * parts)  # as backward will see them
    row, end = tl.load(cell + 1) + tl.arange(0, total.shape[0]), tl.load(cell + 2)
    slot = tl.load(slot_of_row + tl.minimum(row, end - 1))
    line, weight = row.to(tl.int64)[:, None], tl.load(weights + slot).to(tl.float32)[:, None]
    for i in tl.static_range(2):
        a, b = pieces[i], pieces[i + 2 * parts - 2]
        column = first_column + i * (BLOCK_N // 2) + tl.arange(0, BLOCK_N // 2)[None, :]
        inside = (row < end)[:, None] & (column < WIDTH)
        if preact is not None:
            tl.store(preact + line * (parts * WIDTH) + column, a, mask=inside)
            if GATED:
                tl.store(preact + line * (parts * WIDTH) + WIDTH + column, b, mask=inside)
        value = activate(a.to(tl.float32), b.to(tl.float32), FUNCTION, GATED, CLAMP, OFFSET)[0]
        tl.store(postact + line * WIDTH + column, value * weight, mask=inside)


@triton.jit
def lanes_of(
    first_column: tl.tensor, WIDTH: tl.constexpr, BLOCK_N: tl.constexpr, PARTS: tl.constexpr
) -> tl.tensor:
    """The rows of the first matrix that make such a tile."""
    lane = tl.arange(0, PARTS * BLOCK_N)
    return wrapped(first_column + lane % BLOCK_N, WIDTH, BLOCK_N) + lane // BLOCK_N * WIDTH


@triton.jit
def _activation_backward_kernel(
    postact: tl.tensor,  # arrives holding d_postact
    preact: tl.tensor,
    weights: tl.tensor,
    slot_of_row: tl.tensor,
    d_preact: tl.tensor,  # with None, it only writes postact
    d_weights: tl.tensor,
    count: tl.tensor,
    WIDTH: tl.constexpr,
    FUNCTION: tl.constexpr,
    GATED: tl.constexpr,
    CLAMP: tl.constexpr,
    OFFSET: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    slot = tl.load(slot_of_row + row, mask=row < count, other=-1)
    weight = tl.load(weights + slot, mask=slot >= 0, other=0.0).to(tl.float32)
    d_weight = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for start in range(0, WIDTH, BLOCK_N):
        column = start + tl.arange(0, BLOCK_N)[None, :]
        inside = (slot >= 0) & (column < WIDTH)
        place = row * (2 * WIDTH if GATED else WIDTH) + column
        if d_preact is not None:
            d_postact = tl.load(postact + row * WIDTH + column, inside, 0.0).to(tl.float32)
        a = tl.load(preact + place, mask=inside, other=0.0).to(tl.float32)
        b = tl.load(preact + place + WIDTH, mask=inside, other=0.0).to(tl.float32) if GATED else a
        value, along_a, along_b = activate(a, b, FUNCTION, GATED, CLAMP, OFFSET)
        if d_preact is not None:
            d_weight += d_postact * value
            tl.store(d_preact + place, d_postact * weight * along_a, mask=inside)
            if GATED:
                tl.store(d_preact + place + WIDTH, d_postact * weight * along_b, mask=inside)
        tl.store(postact + row * WIDTH + column, value * weight, mask=inside)
    if d_preact is not None:
        tl.store(d_weights + slot, tl.sum(d_weight, 1)[:, None], mask=slot >= 0)


_activation_backward = Launcher(_activation_backward_kernel, num_warps=4)


def activation_backward(
    d_postact: Tensor, preact: Tensor, weights: Tensor, sorting: Sorting, activation: Activation
) -> tuple[Tensor, Tensor, Tensor]:
    """`d_preact`, `d_weights`, and `postact`, which takes the memory of `d_postact`."""
    d_preact, d_weights = torch.empty_like(preact), torch.zeros_like(weights)
    _launch((d_postact, preact, weights, sorting.slot_of_row, d_preact, d_weights), activation)
    return d_preact, d_weights, d_postact


def weighted_activation(
    preact: Tensor, weights: Tensor, sorting: Sorting, options: Activation
) -> Tensor:
    """`postact`, after an fp8 GEMM."""
    postact = preact.new_empty(len(preact), preact.size(1) // (1 + options.gated))
    _launch((postact, preact, weights, sorting.slot_of_row, None, None), options)
    return postact


def _launch(tensors: tuple[Any, ...], activation: Activation) -> None:
    count, width = tensors[0].shape
    sizes = count, width, *activation, _BLOCK_M, _BLOCK_N
    _activation_backward(-(-count // _BLOCK_M), tensors, sizes)
