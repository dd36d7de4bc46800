"""The layers' kernels in torch: for CPU tensors, and for a backward that is itself differentiated.

The Triton files say what each function computes.
"""

import math

import torch
from torch import Tensor

from .options import Activation, HeadNorms, Norm, Rotation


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


def packed_positions(
    offsets: Tensor, tokens: int, rows: int, ranks: int, rank: int, running: bool | None
) -> Tensor:
    token = torch.arange(tokens, device=offsets.device, dtype=offsets.dtype)
    document = torch.searchsorted(offsets[1:-1] // ranks, token, right=True)
    start = offsets[document]
    half = (offsets[document + 1] - start) // ranks // 2
    position = token - start // ranks
    if ranks > 1:
        position = position + torch.where(position < half, rank, 2 * ranks - rank - 2) * half
    position = position + start * (offsets[-1] == rows if running is None else running)
    return position.clamp(0, rows - 1).int()


def rotate(
    x: Tensor, angles: Tensor, positions: Tensor | None, options: Rotation, backward: bool
) -> Tensor:
    angles = (angles if positions is None else angles[positions]).float()
    rotated = angles.size(3)
    column = torch.arange(rotated, device=x.device)
    partner = column ^ 1 if options.interleaved else (column + rotated // 2) % rotated
    sin = angles.sin() * torch.where(column < partner, -1, 1)
    part = x[..., :rotated].float()
    turned = part * angles.cos() + part[..., partner] * (sin[..., partner] if backward else sin)
    return torch.cat([(turned * options.scale).to(x.dtype), x[..., rotated:]], -1).contiguous()


def _parts(joined: Tensor, queries: int) -> tuple[Tensor, Tensor, Tensor]:
    heads = joined.unflatten(3, (queries + 2, joined.size(3) // (queries + 2)))
    return heads[:, :, :, :queries].flatten(2, 3), heads[:, :, :, -2], heads[:, :, :, -1]


def split_qkv(
    joined: Tensor,
    queries: int,
    angles: Tensor | None,
    options: Rotation,
    norms: HeadNorms | None = None,
) -> tuple[Tensor, ...]:
    query, key, value = _parts(joined, queries)
    if norms is not None:
        query = norm(query.float(), norms.query_weight, None, norms.options)
        key = norm(key.float(), norms.key_weight, None, norms.options)
    if angles is not None:
        query, key = (rotate(part, angles, None, options, False) for part in (query, key))
    return tuple(joined.new_empty(part.shape).copy_(part) for part in (query, key, value))


def join_qkv(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    angles: Tensor | None,
    options: Rotation,
    norms: HeadNorms | None = None,
    kept: Tensor | None = None,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    queries, of_queries, of_keys = query.size(2) // key.size(2), None, None
    if angles is not None:
        query, key = (rotate(part.float(), angles, None, options, True) for part in (query, key))
    if norms is not None and kept is not None:
        x, y, _ = _parts(kept, queries)
        query, of_queries, _ = norm_backward(x, norms[0], None, query, None, norms.options)
        key, of_keys, _ = norm_backward(y, norms[1], None, key, None, norms.options)
    grouped = query.unflatten(2, (key.size(2), queries)).flatten(3)
    return torch.cat([grouped, key, value], 3).to(value.dtype), of_queries, of_keys
