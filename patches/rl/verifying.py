"""Compares a call with the framework's own function, which takes fp32 logits in pieces.

For the gradients, both run again on a copy of the inputs, with the real upstream gradient. All
ranks of the group make the same collectives here: they count the same calls and cut the same
pieces, and a difference is reduced over the group before it can stop one of them.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._engine import Record
from ..._engine.stock import stock as in_stock
from ...ops._collectives import Group, shard_of
from .._megatron import verify
from .._megatron.difference import PIECE, difference, norm_difference, tolerance

# The frameworks' entropy subtracts two sums of the logits' size, so it is this far off in fp32.
_CANCELLATION = 1e-3
# Where stock's head rounds its logits, that of a logit of 16 moves its probability by 8 roundings.
_LOGIT_ROUNDINGS = 8


class Rivals(NamedTuple):
    record: Record
    group: Group
    # Both take the call's tensors, and return what the framework's function returns.
    stock: Callable[..., Any]
    ours: Callable[..., Any]
    reason: str | None = None  # why the framework's other arguments need its own code
    rounding: float = 0.0  # the epsilon to which stock's own GEMM rounds its logits


def compared(call: Rivals, inputs: Sequence[Tensor], per_token: Sequence[Tensor]) -> Any:
    """Makes the call. `inputs` are the logits, or the hidden states and the weight."""
    comparison = _Comparison(call, inputs, per_token)
    results = call.ours(*inputs, *per_token)
    found = _tensors_in(results)
    comparison.of_values(found)
    trained = [each for each in found if each.requires_grad]

    def in_backward(upstreams: Sequence[Tensor | None]) -> None:
        hook.remove()  # frees the copies
        comparison.of_gradients(dict(zip(places, upstreams, strict=True)))

    if places := [place for place, each in enumerate(found) if each.requires_grad]:
        hook = torch.autograd.graph.register_multi_grad_hook(trained, in_backward)
    return results


def _tensors_in(results: Any) -> list[Tensor]:
    if isinstance(results, dict):
        results = tuple(results[name] for name in sorted(results))
    return [results] if isinstance(results, Tensor) else [r for r in results if r is not None]


class _Comparison:
    def __init__(self, call: Rivals, inputs: Sequence[Tensor], per_token: Sequence[Tensor]) -> None:
        self._call, self._is_head = call, len(inputs) > 1
        self._inputs = [each.detach().clone() for each in inputs]
        self._per_token = [each.clone() for each in per_token]
        kind, first = inputs[0].device.type, inputs[0]
        autocast = kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)
        self._autocast = torch.autocast(*autocast)  # backward runs outside the caller's
        width = len(inputs[1]) if self._is_head else first.size(-1)
        # Stock's results mean nothing for a label outside the vocabulary, or at verl's padding.
        self._counted = first.new_ones(first.shape[:-1], dtype=torch.bool)
        for labels in per_token[:1]:
            known = (labels >= 0) & (labels < width * shard_of(call.group)[1])
            self._counted = known.reshape(first.shape[:-1])
        for temperatures in per_token[1:]:
            self._counted &= temperatures > 0

    @torch.no_grad()
    def of_values(self, results: list[Tensor]) -> None:
        for piece in self._pieces():
            wanted = self._run(self._stock, piece)[1]
            for ours, stock in zip(results, wanted, strict=True):
                found, true = (self._only_counted(each, piece) for each in (piece(ours), stock))
                floor = 8.0 if self._call.rounding else 1.0
                self._judge("values", difference(found, true, floor), found.dtype)

    @torch.enable_grad()
    def of_gradients(self, upstreams: dict[int, Tensor | None]) -> None:
        for piece in self._pieces():
            given = {
                place: self._only_counted(piece(upstream), piece)
                for place, upstream in upstreams.items()
                if upstream is not None
            }
            ours, stock = (self._gradients(f, piece, given) for f in (self._call.ours, self._stock))
            # Where the policy is sure, the gradient of its logits is a difference that cancels.
            floor = 0 if self._is_head else 0.1 * sum(each.norm() for each in given.values())
            for found, true in zip(ours, stock, strict=True):
                # Stock's is not finite where a loss scale overflowed, or it met a masked logit.
                gap = norm_difference(found, true, floor).where(true.isfinite().all(), 0)
                self._judge("gradients", gap, found.dtype)

    def _pieces(self) -> Iterator[Callable[[Tensor], Tensor]]:
        """Functions that each cut the same positions out of any tensor with a value per token."""
        first = self._inputs[0]
        if self._is_head:  # stock's holds few logits too
            yield lambda tensor: tensor
            return
        dim = first.dim() - 2
        length = first.size(dim)
        step = max(PIECE * length // first.numel(), 1)
        for start in range(0, length, step):
            yield functools.partial(
                torch.narrow, dim=dim, start=start, length=min(step, length - start)
            )

    def _stock(self, first: Tensor, *others: Tensor) -> Any:
        with in_stock():
            return self._call.stock(first if self._is_head else first.float(), *others)

    def _run(self, function: Callable[..., Any], piece: Any) -> tuple[list[Tensor], list[Tensor]]:
        leaves = [piece(each).detach().requires_grad_() for each in self._inputs]
        tensors = *leaves, *map(piece, self._per_token)
        with self._autocast:  # stock overwrites its arguments
            results = function(*(t.clone(memory_format=torch.contiguous_format) for t in tensors))
        return leaves, _tensors_in(results)

    def _gradients(
        self, function: Callable[..., Any], piece: Any, upstreams: dict[int, Tensor]
    ) -> Sequence[Tensor]:
        leaves, results = self._run(function, piece)
        given = [each.to(results[place].dtype) for place, each in upstreams.items()]
        return torch.autograd.grad([results[place] for place in upstreams], leaves, given)

    def _only_counted(self, tensor: Tensor, piece: Any) -> Tensor:
        return tensor.where(piece(self._counted).reshape(tensor.shape), 0).contiguous()

    def _judge(self, what: str, found: Tensor, dtype: torch.dtype) -> None:
        allowed = _CANCELLATION + max(tolerance(dtype), _LOGIT_ROUNDINGS * self._call.rounding)
        verify.judge(self._call.record, what, found, allowed, self._call.group)
