"""torch's flash attention, with the windows and packed rows that its public function lacks."""

from typing import Any

import torch
from torch import Tensor
from torch.backends.cuda import SDPAParams, can_use_flash_attention
from torch.nn.functional import pad

from ...kernels.internals import flash_backward, flash_forward
from .masks import Mask

WIDEST_GRID = 65535  # CUDA's limit on the two sides that count a call's heads and its documents


def takes(query: Tensor, key: Tensor, value: Tensor, dropout: float) -> bool:
    if not (query.is_cuda and query.dtype == key.dtype == value.dtype):
        return False
    if query.size(-1) % 8 or value.size(-1) > query.size(-1):
        return False
    probe = query if query.dim() == 4 else query[None]
    # Some GPUs have no backward for large heads, and torch says so only if it sees one coming.
    # With dropout the answer must not depend on that, or recomputing would drop other entries.
    trains = torch.is_grad_enabled() and (key.requires_grad or value.requires_grad)
    if (dropout or trains) and not (probe.requires_grad and torch.is_grad_enabled()):
        with torch.enable_grad():
            return _accepts(probe.new_empty(1, 1, 1, probe.size(3)).requires_grad_(), dropout)
    return _accepts(probe, dropout)


def _accepts(probe: Tensor, dropout: float) -> bool:
    return can_use_flash_attention(SDPAParams(probe, probe, probe, None, dropout, False, False))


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
    left, right = (-1 if side is None else side for side in mask.window)
    options = {"scale": scale, "window_size_left": left, "window_size_right": right}
    sinks = None if sinks is None else sinks.float().repeat(batch)

    def launch(tensors: list[Tensor], rows: tuple[Any, ...], own: Tensor | None = None) -> Tensor:
        arguments = (*rows, dropout, right == 0)
        if sinks is None:
            return flash_forward(*tensors, *arguments, False, **options)[0]
        return _WithSinks.apply(*tensors, sinks, own, arguments, options)

    if (documents := mask.documents) is None:
        output = launch([tensor[None] for tensor in tensors], (None, None, mask.queries, mask.keys))
    elif len(documents.bounds) <= WIDEST_GRID + 1:
        output = launch(tensors, (*[documents.bounds] * 2, *[documents.longest] * 2))
    else:
        output = torch.zeros_like(tensors[0], memory_format=torch.contiguous_format)
        token = torch.arange(len(output), device=output.device)[:, None, None]
        for first in range(0, len(documents.bounds) - 1, WIDEST_GRID):
            bounds = documents.bounds[first : first + WIDEST_GRID + 1]
            # A launch leaves other documents' rows unwritten, in its output and its gradients.
            own = (bounds[0] <= token) & (token < bounds[-1])
            rows = bounds, bounds, documents.longest, documents.longest
            output = launch([t.where(own, 0) for t in tensors], rows, own).where(own, output)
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
        written: Tensor | None,
        arguments: tuple[Any, ...],
        options: dict[str, Any],
    ) -> Tensor:
        output, keys_lse, *random_state, _ = flash_forward(
            query, key, value, *arguments, False, **options
        )
        lse = torch.logaddexp(keys_lse, sinks[:, None])  # [..., heads, queries]
        output *= (keys_lse - lse).exp().mT[..., None]
        ctx.save_for_backward(query, key, value, output, lse, sinks, *random_state)
        ctx.written, ctx.arguments, ctx.options = written, arguments, options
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
            by_query = (sinks[:, None] - lse).exp() * along_output
            if ctx.written is not None:
                by_query = by_query.where(ctx.written.flatten(), 0)
            to_sinks = -by_query.sum(-1).flatten()
        return *gradients, to_sinks, None, None, None
