"""How the kernels find a row of logits, and scale and cap it."""

import triton
import triton.language as tl
from torch import Tensor

# Fusing x * scale - peak into one rounding leaves a residue where x is the peak, and for a huge
# logit the exponential of that residue is inf.
EXACT = {"enable_fp_fusion": False}


def addressed_by_row(logits: Tensor) -> tuple[Tensor, tuple[int | None, int, int | None, int]]:
    """The logits, `row_offset`'s arguments and the width. Copies if two strides are too few."""
    width = logits.shape[-1]
    if not logits.is_contiguous():
        if logits.stride(-1) == 1 and logits.dim() == 2:
            return logits, (None, logits.stride(0), None, width)
        if logits.stride(-1) == 1 and logits.dim() == 3:
            return logits, (logits.size(1), logits.stride(0), logits.stride(1), width)
        logits = logits.contiguous()
    return logits, (None, width, None, width)


@triton.jit
def row_offset(
    row: tl.tensor, inner: tl.tensor, stride: tl.tensor, inner_stride: tl.tensor
) -> tl.tensor:
    if inner is None:
        return row * stride
    else:
        return (row // inner) * stride + (row % inner) * inner_stride


@triton.jit
def is_ignored(label: tl.tensor, ignore_index: tl.tensor) -> tl.tensor:
    if ignore_index is None:
        return label < 0
    else:
        return label == ignore_index


@triton.jit
def exp(x: tl.tensor) -> tl.tensor:
    # tl.exp spends extra instructions on results below 1e-38.
    return tl.exp2(x * 1.4426950408889634)


@triton.jit
def _tanh(u: tl.tensor) -> tl.tensor:
    # libdevice has one, but Triton's interpreter cannot run it. Near 0, 1 - decay would cancel.
    decay = exp(-2.0 * tl.abs(u))
    far = (1.0 - decay) / (1.0 + decay)
    small = tl.abs(u) < 0.35
    v = tl.where(small, u, 0.0)
    q = v * v
    series = -1 / 3 + q * (2 / 15 + q * (-17 / 315 + q * (62 / 2835 - q * (1382 / 155925))))
    return tl.where(small, v + v * q * series, tl.where(u < 0, -far, far))


@triton.jit
def transformed(logit: tl.tensor, scale: tl.tensor, softcap: tl.tensor) -> tl.tensor:
    """x = softcap * tanh(scale * logit / softcap), in fp32."""
    x = logit.to(tl.float32)
    if scale is not None:
        x = x * scale
    if softcap is not None:
        x = softcap * _tanh(x * (1.0 / softcap))
    return x
