"""A stretch of a checkpoint's first pass that keeps its graph, so the second pass need not run it.

The graph holds none of the stretch's inputs. The second pass makes those again, and hands them to
the one node that stands for the whole stretch there.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Parameter

from ..kernels.internals import bare_apply, version_of


class Kept:
    """A tensor's values, as they were when this was made."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor, self._version = tensor.detach(), version_of(tensor)

    def is_intact(self) -> bool:
        return version_of(self.tensor) == self._version


class _View(NamedTuple):
    """A part of a tensor that the second pass makes again."""

    source: int
    shape: Sequence[int]
    strides: Sequence[int]
    offset: int

    def of(self, sources: Sequence[Tensor]) -> Tensor:
        source = sources[self.source]
        return source.as_strided(self.shape, self.strides, source.storage_offset() + self.offset)


class _Blank(NamedTuple):
    """An output whose values nobody reads."""

    shape: Sequence[int]
    dtype: torch.dtype


class _Mailbox:
    """What the graph refers to. It leads back to no graph, as no collector would see that cycle."""

    def __init__(self, sources: Sequence[Tensor]) -> None:
        self.sources, self.read, self.kept = list(sources), set[int](), list[Kept]()
        self.gradients: Sequence[Tensor | None] = ()

    def view_of(self, tensor: Tensor) -> _View | None:
        start = tensor.data_ptr()
        reach = sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
        for index, source in enumerate(self.sources):
            offset = (start - source.data_ptr()) // source.itemsize
            is_inside = offset >= 0 and offset + reach < source.numel() and tensor.numel()
            if is_inside and source.dtype == tensor.dtype and source.is_contiguous():
                return _View(index, tensor.shape, tensor.stride(), offset)
        return None

    def pack(self, tensor: Tensor) -> Any:
        if isinstance(tensor, Parameter):
            return tensor
        if (view := self.view_of(tensor)) is not None:
            self.read.add(view.source)
            return view
        self.kept.append(Kept(tensor))
        return self.kept[-1]

    def unpack(self, packed: Any) -> Tensor:
        if isinstance(packed, Kept) and not packed.is_intact():
            raise RuntimeError("A tensor that backward needs was changed in place after its use.")
        if isinstance(packed, _View):
            return packed.of(self.sources)
        return packed.tensor if isinstance(packed, Kept) else packed  # type: ignore[no-any-return]

    def take_gradients(self) -> tuple[Tensor | None, ...]:
        gradients, self.gradients = self.gradients, ()
        return tuple(gradients)


class Stretch:
    def __init__(self, inputs: Sequence[Tensor | None]) -> None:
        """Parameters and None among the inputs reach the function as they are."""
        self._given = list(inputs)
        self._places = [i for i, x in enumerate(inputs) if not isinstance(x, Parameter | None)]
        self._mailbox = _Mailbox([self._given[i].detach() for i in self._places])  # type: ignore[union-attr]
        self._anchor = self._mailbox.sources[0].new_empty(0).requires_grad_()
        self._outputs: list[Any] = []

    @property
    def kept(self) -> list[Kept]:
        return [*self._mailbox.kept, *(each for each in self._outputs if isinstance(each, Kept))]

    def add_source(self, tensor: Tensor) -> None:
        """From inside the function: `replay` will be given this tensor too."""
        self._mailbox.sources.append(tensor.detach())

    def record(self, function: Callable[..., Any], is_read: bool) -> Any:
        """The function's tensor or tensors. Unless the first `is_read` later, it is not kept."""
        mailbox, arguments, self._given = self._mailbox, self._given, []
        with torch.enable_grad():
            entered = _enter(self._anchor, mailbox, *mailbox.sources)
            for place, tensor in zip(self._places, entered, strict=True):
                arguments[place] = tensor
            with torch.autograd.graph.saved_tensors_hooks(mailbox.pack, mailbox.unpack):
                result = function(*arguments)
            self._is_single = isinstance(result, Tensor)
            outputs = (result,) if self._is_single else result
            self._end = _leave(mailbox, *outputs)
        self._outputs = [mailbox.view_of(each) or Kept(each) for each in outputs]
        if not is_read:
            self._outputs[0] = _Blank(outputs[0].shape, outputs[0].dtype)
        self._shapes, mailbox.sources = [each.shape for each in mailbox.sources], []
        return result.detach() if self._is_single else tuple(each.detach() for each in outputs)

    def replay(self, inputs: Sequence[Tensor | None], added: Sequence[Tensor] = ()) -> Any:
        sources: list[Any] = [*(inputs[place] for place in self._places), *added]
        if [each.shape for each in sources] != self._shapes:
            raise RuntimeError(
                "A recomputed layer has inputs of other shapes than in its forward pass. To "
                "recompute all of it, set MEGA_ADAPT_DISABLE=recompute."
            )
        outputs = _splice(self._anchor, self, *(each.contiguous() for each in sources))
        return outputs[0] if self._is_single else outputs


class _Enter(torch.autograd.Function):
    """Leaves would do, but a graph holds its leaves."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, mailbox: _Mailbox, *inputs: Tensor) -> Any:
        ctx.mailbox = mailbox
        ctx.set_materialize_grads(False)
        return tuple(each.detach() for each in inputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> Any:
        ctx.mailbox.gradients = gradients
        return (None,) * (2 + len(gradients))


class _Leave(torch.autograd.Function):
    """Its empty result keeps the graph alive, without the outputs' values."""

    @staticmethod
    def forward(ctx: Any, mailbox: _Mailbox, *outputs: Tensor) -> Tensor:
        ctx.mailbox = mailbox
        return outputs[0].new_empty(0)

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> Any:
        return None, *ctx.mailbox.take_gradients()


class _Splice(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, anchor: Tensor, stretch: Stretch, *sources: Tensor) -> Any:
        ctx.mailbox, ctx.end, ctx.inputs = stretch._mailbox, stretch._end, len(stretch._places)
        ctx.mailbox.kept = []  # backward then frees each after its use
        ctx.save_for_backward(
            *(x if i in ctx.mailbox.read else None for i, x in enumerate(sources))
        )
        ctx.set_materialize_grads(False)

        def value(output: Any) -> Tensor:
            if isinstance(output, _Blank):
                return anchor.new_empty(output.shape, dtype=output.dtype)
            return (output.tensor if isinstance(output, Kept) else output.of(sources)).detach()

        return tuple(map(value, stretch._outputs))

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor | None) -> Any:
        mailbox = ctx.mailbox
        mailbox.sources, mailbox.gradients = ctx.saved_tensors, upstream
        torch.autograd.backward(ctx.end, ctx.end.detach())
        added, mailbox.sources = len(mailbox.sources) - ctx.inputs, []
        return None, None, *(mailbox.take_gradients() or (None,) * ctx.inputs), *(None,) * added


class _KnownSum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, value: Tensor, *terms: Tensor) -> Tensor:
        ctx.terms = len(terms)
        return value.detach()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Any:
        return None, *(upstream,) * ctx.terms


_enter, _leave, _splice = map(bare_apply, (_Enter, _Leave, _Splice))
known_sum = bare_apply(_KnownSum)  # (value, *terms): the value, with the gradient of their sum
