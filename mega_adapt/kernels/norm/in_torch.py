"""The norms in torch: for CPU tensors, and for a backward that is itself differentiated."""

from torch import Tensor

from .options import Norm


def _unit(x: Tensor, options: Norm) -> tuple[Tensor, Tensor]:
    x = x.float()
    if not options.rms:
        x = x - x.mean(-1, keepdim=True)
    inverse_deviation = (x.square().mean(-1, keepdim=True) + options.eps).rsqrt()
    return x * inverse_deviation, inverse_deviation


def _gain(weight: Tensor, options: Norm) -> Tensor:
    return weight.float() + 1 if options.zero_centered else weight.float()


def norm(x: Tensor, weight: Tensor, bias: Tensor | None, options: Norm) -> Tensor:
    y = _unit(x, options)[0] * _gain(weight, options)
    return (y if bias is None else y + bias).to(x.dtype).contiguous()


def norm_backward(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    dy: Tensor,
    residual_gradient: Tensor | None,
    options: Norm,
) -> tuple[Tensor, Tensor, Tensor | None]:
    (unit, inverse_deviation), dy = _unit(x, options), dy.float()
    scaled = dy * _gain(weight, options)
    dx = scaled - unit * (scaled * unit).mean(-1, keepdim=True)
    if not options.rms:
        dx = dx - scaled.mean(-1, keepdim=True)
    dx = dx * inverse_deviation
    if residual_gradient is not None:
        dx = dx + residual_gradient
    bias_gradient = None if bias is None else dy.sum_to_size(bias.shape).to(bias.dtype)
    return dx.to(x.dtype), (dy * unit).sum_to_size(weight.shape).to(weight.dtype), bias_gradient
