"""The casts' arithmetic, which bounds their speed. PTX does it in half of Triton's instructions."""

import os

import torch
import triton
import triton.language as tl

IS_COMPILED = tl.constexpr(os.environ.get("TRITON_INTERPRET") != "1")
_LARGEST_FP32 = tl.constexpr(torch.finfo(torch.float32).max)
# The steps of `div.rn` and `rcp.rn`, without their branch for a subnormal reciprocal. A sixteenth
# of the divisor has none. Where the quotient overflows, it is infinite or NaN.
_QUOTIENT = tl.constexpr("""{
    .reg .f32 b, r, e; mul.rn.f32 b, $1, 0.0625; rcp.approx.ftz.f32 r, b; neg.f32 b, b;
    fma.rn.f32 e, b, r, 1.0; fma.rn.f32 r, r, e, r;
    mul.rn.f32 $0, $2, r; fma.rn.f32 e, b, $0, $2; fma.rn.f32 $0, e, r, $0;
}""")
_RECIPROCAL = tl.constexpr("""{
    .reg .f32 b, r, e; mul.rn.f32 b, $1, 0.0625; rcp.approx.ftz.f32 r, b; mul.rn.f32 r, r, 0.0625;
    neg.f32 b, $1; fma.rn.f32 e, b, r, 1.0; fma.rn.f32 $0, r, e, r;
}""")
_TO_BF16 = tl.constexpr("cvt.rn.bf16x2.f32 $0, $1, 0f00000000;")  # into the upper half
_TO_WORD = """{
    .reg .b16 low, high; cvt.rn.satfinite.TYPEx2.f32 low, $2, $1;
    cvt.rn.satfinite.TYPEx2.f32 high, $4, $3; mov.b32 $0, {low, high};
}"""
_TO_E4M3, _TO_E5M2 = (tl.constexpr(_TO_WORD.replace("TYPE", name)) for name in ("e4m3", "e5m2"))


@triton.jit
def scale_for(amax: tl.tensor, LARGEST: tl.constexpr, POWER_OF_TWO: tl.constexpr) -> tl.tuple:
    """And its inverse."""
    is_usable = (amax > 0) & (amax <= _LARGEST_FP32)
    if IS_COMPILED:
        operands = [amax, tl.full(amax.shape, LARGEST / 16, tl.float32)]
        scale = tl.inline_asm_elementwise(_QUOTIENT, "=&f,f,f", operands, tl.float32, True, 1)
    else:
        scale = LARGEST / tl.where(is_usable, amax, LARGEST)
    scale = tl.where(is_usable, tl.minimum(scale, _LARGEST_FP32), 1.0)
    if POWER_OF_TWO:
        scale = (scale.to(tl.int32, bitcast=True) & -(2**23)).to(tl.float32, bitcast=True)
    if IS_COMPILED:
        inverse = tl.inline_asm_elementwise(_RECIPROCAL, "=f,f", [scale], tl.float32, True, 1)
    else:
        inverse = 1.0 / scale
    return scale, inverse


@triton.jit
def rounded_to(values: tl.tensor, TYPE: tl.constexpr) -> tl.tensor:
    """From fp32 to fp32."""
    if IS_COMPILED and tl.bfloat16 == TYPE:
        values = tl.inline_asm_elementwise(_TO_BF16, "=r,f", [values], tl.float32, True, 1)
    else:
        values = values.to(TYPE).to(tl.float32)
    return values


@triton.jit
def words_of(values: tl.tensor, TYPE: tl.constexpr) -> tl.tensor:
    """Each four neighbours in a row, rounded to fp8, as one word. Triton is slow to move bytes."""
    even, odd = values.reshape(values.shape[0], values.shape[1] // 4, 2, 2).split()
    first, third = even.split()
    second, fourth = odd.split()
    four = first, second, third, fourth
    if IS_COMPILED:
        TO_WORD: tl.constexpr = _TO_E4M3 if tl.float8e4nv == TYPE else _TO_E5M2
        words = tl.inline_asm_elementwise(TO_WORD, "=r,f,f,f,f", four, tl.uint32, True, 1)
    else:
        words = tl.zeros(first.shape, tl.uint32)
        for i in tl.static_range(4):
            words |= four[i].to(TYPE).to(tl.uint8, bitcast=True).to(tl.uint32) << 8 * i
    return words
