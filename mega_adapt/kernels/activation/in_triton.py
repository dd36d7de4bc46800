"""An MLP's activation, in units of its result's size.

    gated:    y = f(a) * b, where [a, b] = x + bias      Forward moves 3, and backward 5.
    ungated:  y = f(x + bias)                            Forward moves 2, and backward 3.

A dense MLP has silu, gelu or gelu_tanh, with no clamp or offset.
Backward holds all that y is made of, and can write it again for one unit more.
"""

import math

import triton
import triton.language as tl
from torch import Tensor

from ..launch import Launcher
from ..strides import contiguous
from .options import Activation

_BLOCK = 1024


@triton.jit
def value_and_slope(a: tl.tensor, FUNCTION: tl.constexpr):  # type: ignore[no-untyped-def]
    """Each function is a * share(a)."""
    if FUNCTION == "silu":
        share = tl.sigmoid(a)
        growth = share * (1.0 - share)
    elif FUNCTION == "gelu_tanh":  # (1 + tanh(u)) / 2 is sigmoid(2 u)
        share = tl.sigmoid(1.5957691216057308 * a * (1.0 + 0.044715 * a * a))
        growth = share * (1.0 - share) * 1.5957691216057308 * (1.0 + 3 * 0.044715 * a * a)
    else:
        share = 0.5 + 0.5 * tl.erf(0.7071067811865476 * a)
        growth = 0.3989422804014327 * tl.exp(-0.5 * a * a)
    return a * share, share + a * growth


@triton.jit
def _activation_kernel(
    x: tl.tensor,
    bias: tl.tensor,
    y: tl.tensor,  # None writes no result
    dy: tl.tensor,  # None, with dx, writes no gradient
    dx: tl.tensor,
    count: tl.tensor,
    WIDTH: tl.constexpr,
    FUNCTION: tl.constexpr,
    GATED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    result = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside, column = result < count, result % WIDTH
    source = result + result // WIDTH * WIDTH if GATED else result
    a = tl.load(x + source, mask=inside, other=0.0).to(tl.float32)
    b = tl.load(x + source + WIDTH, mask=inside, other=0.0).to(tl.float32) if GATED else 1.0
    if bias is not None:
        a += tl.load(bias + column).to(tl.float32)
        if GATED:
            b += tl.load(bias + column + WIDTH).to(tl.float32)
    value, slope = value_and_slope(a, FUNCTION)
    if dy is not None:
        upstream = tl.load(dy + result, mask=inside, other=0.0).to(tl.float32)
        tl.store(dx + source, upstream * slope * b, mask=inside)
        if GATED:
            tl.store(dx + source + WIDTH, upstream * value, mask=inside)
    if y is not None:
        tl.store(y + result, value * b, mask=inside)


_activation = Launcher(_activation_kernel, num_warps=4)


def activate(x: Tensor, bias: Tensor | None, options: Activation) -> Tensor:
    *leading, width = x.shape
    y = x.new_empty((*leading, width // 2 if options.gated else width))
    _launch((x.contiguous(), contiguous(bias), y, None, None), y, options)
    return y


def activate_backward(
    x: Tensor, bias: Tensor | None, dy: Tensor, options: Activation, with_result: bool
) -> tuple[Tensor, Tensor | None]:
    """The gradient of x, and y if it is asked for, which then takes the memory of dy."""
    dx, dy = x.new_empty(x.shape), dy.contiguous()
    y = dy if with_result else None
    _launch((x.contiguous(), contiguous(bias), y, dy, dx), dy, options)
    return dx, y


def _launch(tensors: tuple[Tensor | None, ...], like_y: Tensor, options: Activation) -> None:
    count = like_y.numel()
    _activation(math.ceil(count / _BLOCK), tensors, (count, like_y.size(-1), *options[:2], _BLOCK))
