"""The experts' activations on a tile in registers. options.Activation gives the formula."""

import triton
import triton.language as tl

from ..layers.activation import value_and_slope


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
