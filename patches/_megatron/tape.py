"""What a recomputed layer's first pass leaves for its second.

The feature `recompute` gives each layer a tape, and the blocks run their steps through it. Only our
own ops and Megatron's attention may be kept: a hook could hand a tensor past the kept graph.
"""

import collections
import contextlib
import contextvars
import enum
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._engine import PatchError
from ...ops.linear.description import Relay
from ...ops.stretch import Kept, Stretch, known_sum
from .modes import megatron


class Part(enum.IntEnum):
    """By the time that it saves for each byte."""

    OUTPUT = 0  # the layer's, in place of the MLP's last GEMM; the next layer keeps it anyway
    ATTENTION = 1
    PROJECTION = 2
    QKV = 3
    PREACT = 4  # the first GEMM's of the MLP or the experts, and the rows that other ranks sent


class _Step(NamedTuple):
    stretch: Stretch
    random_states: Any  # after it
    remake: list[Callable[..., Tensor]]


class Tape:
    def __init__(self, layer: Any, wanted: Collection[Part]) -> None:
        self.layer, self.wanted = layer, set(wanted)
        self.steps = collections.defaultdict[Part, collections.deque[_Step]](collections.deque)
        self.values = collections.defaultdict[Part, collections.deque[Kept]](collections.deque)
        self.promised: Collection[Part] = ()  # other ranks count on this one to skip these
        self.is_replaying = self.is_ending = self.met_other_code = False
        self.check: Callable[[Tensor, Tensor], None] | None = None  # of a kept value, for `verify`
        self._open: _Step | None = None

    def kept(self, part: Part) -> list[Kept]:
        in_steps = (each for step in self.steps[part] for each in step.stretch.kept)
        return [*self.values[part], *in_steps]

    def holds(self, part: Part) -> bool:
        return bool(self.steps[part] or (part is not Part.OUTPUT and self.values[part]))

    def run(self, part: Part, function: Callable[..., Any], *inputs: Tensor | None) -> Any:
        """`function(*inputs)`. All else that it reads must be a parameter, or need no gradient."""
        if torch.is_grad_enabled() != self.is_replaying:
            self.forgo(part)
        if part not in self.wanted or (part is Part.OUTPUT and not self.is_ending):
            return function(*inputs)
        if self.is_replaying:
            return self._replay(part, function, inputs)
        step = self._open = _Step(Stretch(inputs), None, [])
        result = step.stretch.record(function, is_read=part is not Part.OUTPUT)
        self.steps[part].append(step._replace(random_states=_random()._get_all_rng_states()))
        self._open = None
        return result

    def _replay(self, part: Part, function: Callable[..., Any], inputs: Any) -> Any:
        step = self.steps[part].popleft()
        fresh = self.check and torch.no_grad()(function)(*inputs)
        _random()._set_all_rng_states(*step.random_states)
        result = step.stretch.replay(inputs, [self._rows(each, inputs) for each in step.remake])
        if self.check and part is Part.OUTPUT:  # `ending` compares what is made of it
            _first(result).data.copy_(_first(fresh))
        elif self.check:
            self.check(_first(result), _first(fresh))
        return result

    def can_remake(self, rows: Tensor, function: Callable[..., Tensor]) -> None:
        """Inside a step: the function makes these rows from its inputs, so they need not stay."""
        if self._open is not None:
            self._open.stretch.add_source(rows)
            self._open.remake.append(function)
            if Part.PREACT in self.wanted:
                self.values[Part.PREACT].append(Kept(rows))

    def _rows(self, remake: Callable[..., Tensor], inputs: Any) -> Tensor:
        if Part.PREACT in self.wanted:
            return self.values[Part.PREACT].popleft().tensor
        with torch.no_grad():
            return remake(*inputs)

    @property
    def keeps_preact(self) -> bool:
        return self._open is None or Part.PREACT in self.wanted

    def ending(self, compute: Callable[[], Any], why_read: Callable[[], str | None]) -> Any:
        """The layer's output, which the second pass knows. So there, the MLP's result is a blank.

        `why_read` says if anything but the residual connection may see that result.
        """
        if Part.OUTPUT in self.wanted and why_read():
            self.calls_other_code(Part.OUTPUT)
        if Part.OUTPUT not in self.wanted:
            return compute()
        self.is_ending = True
        output = compute()
        self.is_ending = False
        if Part.OUTPUT not in self.wanted:
            return output
        if not self.is_replaying:
            self.values[Part.OUTPUT].append(Kept(output))
            return output
        known = self.values[Part.OUTPUT].popleft().tensor
        if self.check:
            self.check(known, output)
        return known_sum(known, output)

    def forgo(self, *parts: Part) -> None:
        for part in self.wanted.intersection(parts):
            if part in self.promised:
                raise PatchError(
                    "A hook or a patch was added to a recomputed layer between its forward and its "
                    "backward pass, and other ranks will skip that part. Add it before forward, or "
                    "set MEGA_ADAPT_DISABLE=recompute."
                )
            self.wanted.remove(part)
            self.steps[part].clear()
            self.values[part].clear()

    def calls_other_code(self, *parts: Part, on: Collection[Tensor] = ()) -> None:
        """In place of these parts. It could edit the tensors that it gets, and leave no trace."""
        self.met_other_code = True
        self.forgo(*parts)
        for part in () if self.is_replaying else list(self.wanted):
            if not set(map(address_of, on)).isdisjoint(
                address_of(k.tensor) for k in self.kept(part)
            ):
                self.forgo(part)


class Slot(NamedTuple):
    """Where a block's step is kept."""

    tape: Tape
    part: Part
    relay: Relay | None = None  # of an MLP's two


def _first(result: Any) -> Any:
    return result if isinstance(result, Tensor) else result[0]


def _random() -> Any:
    return megatron("tensor_parallel.random")


def address_of(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr() if type(tensor) is Tensor else 0


NO_TAPE = Tape(None, ())
NO_SLOT = Slot(NO_TAPE, Part.OUTPUT)
_tapes = contextvars.ContextVar[Mapping[int, Tape] | None]("tapes", default=None)


def tape_of(module: Any) -> Tape:
    """For a layer, or its MLP."""
    return NO_TAPE if (tapes := _tapes.get()) is None else tapes.get(id(module), NO_TAPE)


def output_is_known() -> bool:
    """Whether the residual connection that is being made needs only its graph."""
    ending = (tape for tape in (_tapes.get() or {}).values() if tape.is_ending)
    return any(t.is_replaying and Part.OUTPUT in t.wanted and not t.check for t in ending)


@contextlib.contextmanager
def using(tapes: Collection[Tape]) -> Iterator[None]:
    token = _tapes.set({id(each): t for t in tapes for each in (t.layer, t.layer.mlp)})
    try:
        yield
    finally:
        _tapes.reset(token)
