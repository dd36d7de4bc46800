"""The activation in torch: for CPU tensors, and for a backward that is itself differentiated."""

import math

import torch
from torch import Tensor

from .options import Activation


def _halves(x: Tensor, bias: Tensor | None, gated: bool) -> tuple[Tensor, Tensor | float]:
    x = x.float() if bias is None else x.float() + bias
    return (x[..., : x.size(-1) // 2], x[..., x.size(-1) // 2 :]) if gated else (x, 1.0)


def _value(a: Tensor, function: str) -> Tensor:
    if function == "silu":
        return torch.nn.functional.silu(a)
    return torch.nn.functional.gelu(a, approximate="tanh" if function == "gelu_tanh" else "none")


def _slope(a: Tensor, function: str) -> Tensor:
    if function == "silu":
        return a.sigmoid() * (1 + a * (-a).sigmoid())
    if function == "gelu":
        return torch.special.ndtr(a) + a * (a.square() / -2).exp() / math.sqrt(2 * math.pi)
    steepness, cubic = math.sqrt(8 / math.pi), 0.044715 * a.square()
    inner = steepness * a * (1 + cubic)
    return inner.sigmoid() * (1 + a * (-inner).sigmoid() * steepness * (1 + 3 * cubic))


def activate(x: Tensor, bias: Tensor | None, options: Activation) -> Tensor:
    a, b = _halves(x, bias, options.gated)
    return (_value(a, options.function) * b).to(x.dtype).contiguous()


def activate_backward(
    x: Tensor, bias: Tensor | None, dy: Tensor, options: Activation, with_result: bool
) -> tuple[Tensor, Tensor | None]:
    a, b = _halves(x, bias, options.gated)
    value, dx = _value(a, options.function), dy * _slope(a, options.function) * b
    if options.gated:
        dx = torch.cat([dx, dy * value], -1)
    return dx.to(x.dtype), (value * b).to(x.dtype) if with_result else None
