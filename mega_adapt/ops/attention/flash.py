"""torch's flash attention, with the windows and packed rows that its public function lacks."""

from typing import Any

import torch
from torch import Tensor
from torch.backends.cuda import SDPAParams, can_use_flash_attention
from torch.nn.functional import pad

from ...kernels.internals import flash_backward, flash_forward
from .masks import Mask


def takes(query: Tensor, key: Tensor, value: Tensor) -> bool:
    if not (query.is_cuda and query.dtype == key.dtype == value.dtype):
        return False
    if query.size(-1) % 8 or value.size(-1) > query.size(-1):
        return False
    probe = query if query.dim() == 4 else query[None]
    return can_use_flash_attention(SDPAParams(probe, probe, probe, None, 0.0, False, False))


def can_express(mask: Mask) -> bool:
    in_reach = all(side is None or side >= 0 for side in mask.window)
    return mask.hidden is None and mask.queries <= mask.keys and in_reach


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Mask,
    scale: float,
    dropout: float,
    sinks: Tensor | None,
) -> Tensor:
    _, batch, heads, size = query.shape
    value_size = value.size(3)
    if value_size < size:
        value = pad(value, (0, size - value_size))
    # With the batch as more heads, Megatron's layout is the kernel's own.
    tensors = [tensor.flatten(1, 2) for tensor in (query, key, value)]
    if mask.documents is None:
        tensors = [tensor[None] for tensor in tensors]
        rows: tuple[Any, ...] = (None, None, mask.queries, mask.keys)
    else:
        bounds, longest = mask.documents.bounds, mask.documents.longest
        rows = (bounds, bounds, longest, longest)
    left, right = (-1 if side is None else side for side in mask.window)
    arguments = (*rows, dropout, right == 0)
    options = {"scale": scale, "window_size_left": left, "window_size_right": right}
    if sinks is None:
        output = flash_forward(*tensors, *arguments, False, **options)[0]
    else:
        output = _WithSinks.apply(*tensors, sinks.float().repeat(batch), arguments, options)
    output = output.view(-1, batch, heads, size)
    return output if value_size == size else output[..., :value_size]


class _WithSinks(torch.autograd.Function):
    """A sink only enlarges the softmax's denominator, which the kernel's backward is handed."""

    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        sinks: Tensor,
        arguments: tuple[Any, ...],
        options: dict[str, Any],
    ) -> Tensor:
        output, keys_lse, *random_state, _ = flash_forward(
            query, key, value, *arguments, False, **options
        )
        lse = torch.logaddexp(keys_lse, sinks[:, None])  # [..., heads, queries]
        output *= (keys_lse - lse).exp().mT[..., None]
        ctx.save_for_backward(query, key, value, output, lse, sinks, *random_state)
        ctx.arguments, ctx.options = arguments, options
        return output

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, output, lse, sinks, *random_state = ctx.saved_tensors
        gradients = flash_backward(
            upstream, query, key, value, output, lse, *ctx.arguments, *random_state, **ctx.options
        )
        to_sinks = None
        if ctx.needs_input_grad[3]:
            along_output = (upstream.float() * output).sum(-1).mT
            to_sinks = -((sinks[:, None] - lse).exp() * along_output).sum(-1).flatten()
        return *gradients, to_sinks, None, None
