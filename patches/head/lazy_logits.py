"""Logits that are computed only if something reads them, for code that we have never seen.

They are a real tensor to autograd, and every operator gets their true values. Nothing here makes a
collective, so one rank may read them while another does not.
"""

import dataclasses
import math
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..._engine import PatchError
from ...kernels.internals import tensor_without_memory
from ...ops.head.chunks import rows_per_chunk
from ...ops.head.projection import heads_main_grad, heads_placeholder
from ...ops.linear.wgrad import add_weight_gradient

_MAXIMA = torch.ops.aten.max.dim, torch.ops.aten.argmax.default
Step = Callable[[Tensor], Tensor]


@dataclasses.dataclass(eq=False)
class Gemm:
    """What some logits, and their scaled or widened copies, are made from."""

    hidden: Tensor  # of every token. Its gradient is this shard's part.
    weight: Tensor
    dtype: torch.dtype
    accumulation_fusion: bool
    with_gradients: bool = dataclasses.field(default_factory=torch.is_grad_enabled)
    is_read: bool = False
    is_fused: bool = False  # a loss took it, and sends no gradient through the logits
    tensors: list[weakref.ref["LazyLogits"]] = dataclasses.field(default_factory=list)

    def logits(self) -> "LazyLogits":
        return _Linear.apply(self.hidden, self.weight, self).sealed()

    def of(self, hidden: Tensor) -> Tensor:
        rows, weight = hidden.detach().flatten(0, -2).to(self.dtype), self.weight.detach()
        logits = rows.new_empty(*hidden.shape[:-1], len(weight))
        torch.mm(rows, weight.to(self.dtype).t(), out=logits.flatten(0, -2))  # `out`: no autocast
        return logits

    def compute_what_is_held(self) -> bool:
        """Before the weight changes. Returns whether any of its logits were ever computed."""
        for reference in self.tensors:
            if (tensor := reference()) is not None:
                tensor.computed()
        return self.is_read


class LazyLogits(Tensor):
    gemm: Gemm
    scale: float | None
    _steps: tuple[Step, ...]  # from the GEMM to these
    _computed: Tensor | None
    _history: tuple[Any, bool]

    @classmethod
    def make(
        cls, gemm: Gemm, dtype: torch.dtype, scale: float | None, steps: tuple[Step, ...]
    ) -> "LazyLogits":
        shape = *gemm.hidden.shape[:-1], len(gemm.weight)
        self = tensor_without_memory(cls, shape, dtype, gemm.hidden.device)
        self.gemm, self.scale, self._steps, self._computed = gemm, scale, steps, None
        gemm.tensors.append(weakref.ref(self))
        return self

    def sealed(self) -> "LazyLogits":
        self._history = self.grad_fn, self.requires_grad
        return self

    def is_untouched(self) -> bool:
        """Whether a loss on the GEMM has the value and the gradients of one on this tensor."""
        same_mode = torch.is_grad_enabled() == self.gemm.with_gradients
        same_history = self._history == (self.grad_fn, self.requires_grad)
        return same_mode and same_history and not self.gemm.is_read

    def computed(self) -> Tensor:
        """Outside autograd."""
        if self._computed is None:
            self.gemm.is_read = True
            with torch.inference_mode(self.is_inference()):
                self._computed = self._of(self.gemm.hidden)
        return self._computed

    def _of(self, hidden: Tensor) -> Tensor:
        logits = self.gemm.of(hidden)
        for step in self._steps:
            logits = step(logits)
        return logits

    @classmethod
    def __torch_dispatch__(cls, operator: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        first = args[0] if args else None
        if isinstance(first, cls) and torch.Tag.inplace_view in operator.tags:
            _refuse(f"changed the shape or memory of its logits in place, with {operator}")
        if operator in _MAXIMA and not first.gemm.is_read and args[1:] in ((-1,), (2,)):  # type: ignore[union-attr]
            maxima = first._maxima()  # type: ignore[union-attr]
            return maxima if operator is _MAXIMA[0] else maxima[1]
        return operator(*_read(args), **{k: _read(v) for k, v in (kwargs or {}).items()})

    def _maxima(self) -> tuple[Tensor, ...]:
        """For accuracies, such as MTP's, which need no more than a chunk at a time."""
        rows = self.gemm.hidden.detach().flatten(0, -2)
        chunk = rows_per_chunk(len(rows), self.gemm.weight, self.dtype)
        parts = [self._of(some).max(-1) for some in rows.split(chunk)]
        return tuple(torch.cat(each).view(self.shape[:-1]) for each in zip(*parts, strict=True))

    # The loss can do these itself.

    def __mul__(self, factor: Any) -> Tensor:
        if not self._can_take(factor):
            return super().__mul__(factor)
        return _Step.apply(self, lambda logits: logits * factor, self.dtype, factor).sealed()

    __rmul__ = __mul__

    def __truediv__(self, divisor: Any) -> Tensor:
        if not self._can_take(divisor):
            return super().__truediv__(divisor)
        return _Step.apply(self, lambda logits: logits / divisor, self.dtype, 1 / divisor).sealed()

    def float(self, **options: Any) -> Tensor:  # type: ignore[override]
        if options or self.dtype == torch.float32 or not self.is_untouched():
            return super().float(**options)
        return _Step.apply(self, Tensor.float, torch.float32, None).sealed()

    def _can_take(self, number: Any) -> bool:
        return type(number) in (int, float) and 0 < number < math.inf and self.is_untouched()

    # These reach the gradient or the memory without an operator.

    def register_hook(self, hook: Any) -> Any:
        self._needs_the_gradient()
        return super().register_hook(hook)

    def retain_grad(self) -> None:
        self._needs_the_gradient()
        super().retain_grad()

    def _needs_the_gradient(self) -> None:
        if self.gemm.is_fused:
            _refuse("asked for its logits' gradient after it had taken their loss")
        self.computed()

    @property  # type: ignore[override]
    def data(self) -> Tensor:
        return super().data

    @data.setter
    def data(self, new: Tensor) -> None:
        if (new.shape, new.dtype, new.device) != (self.shape, self.dtype, self.device):
            _refuse("gave its logits data of another shape, type or device")
        self._computed, self.gemm.is_read = new.detach().contiguous(), True


def _forward_to_the_values(name: str) -> None:
    def method(self: LazyLogits, *args: Any, **kwargs: Any) -> Any:
        values = self.computed().detach().requires_grad_(self.requires_grad)
        return getattr(values, name)(*args, **kwargs)

    setattr(LazyLogits, name, method)


for _name in (
    *("data_ptr", "untyped_storage", "storage", "record_stream", "tolist", "numpy"),
    *("__dlpack__", "__reduce_ex__", "__deepcopy__"),
):
    _forward_to_the_values(_name)


def _read(argument: Any) -> Any:
    if isinstance(argument, list | tuple):
        return type(argument)(map(_read, argument))
    return argument.computed() if isinstance(argument, LazyLogits) else argument


def _refuse(deed: str) -> None:
    raise PatchError(
        f"The model {deed}, which mega_adapt's fused head cannot follow. "
        "Raise MEGA_ADAPT_HEAD_MEMORY_MIB, or set MEGA_ADAPT_DISABLE=head."
    )


class _Linear(torch.autograd.Function):
    """Its backward runs only for logits that were read."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, gemm: Gemm) -> LazyLogits:
        ctx.save_for_backward(hidden, weight)
        ctx.weight, ctx.fusion = weight, gemm.accumulation_fusion  # saving may drop attributes
        return LazyLogits.make(gemm, gemm.dtype, None, ())

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (hidden, _), weight = ctx.saved_tensors, ctx.weight
        of_hidden = gradient @ weight.to(gradient.dtype) if ctx.needs_input_grad[0] else None
        if not ctx.needs_input_grad[1]:
            return of_hidden, None, None
        inputs, gradient = hidden.flatten(0, -2).to(gradient.dtype), gradient.flatten(0, -2)
        if torch.is_grad_enabled() or (main_grad := heads_main_grad(weight, ctx.fusion)) is None:
            return of_hidden, gradient.t() @ inputs, None
        add_weight_gradient(inputs, gradient, main_grad)
        return of_hidden, heads_placeholder(weight), None


class _Step(torch.autograd.Function):
    """Multiplies by a number, or widens. Either is its own derivative."""

    @staticmethod
    def forward(
        ctx: Any, logits: LazyLogits, step: Step, dtype: torch.dtype, factor: float | None
    ) -> LazyLogits:
        ctx.step = step
        scale = logits.scale if factor is None else float(factor) * (logits.scale or 1.0)
        return LazyLogits.make(logits.gemm, dtype, scale, (*logits._steps, step))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return ctx.step(gradient), None, None, None
