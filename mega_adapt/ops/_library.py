"""Registers a step as an operator that torch.compile keeps whole. Eager calls stay plain calls.

    @step("rms_norm", fake=lambda x, weight, eps: torch.empty_like(x))
    def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return kernels_for("layers", x).rms_norm(x, weight, eps)

A step has no derivative: call it from the forward or the backward of an autograd function.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch.compiler import is_compiling

Step = TypeVar("Step", bound=Callable[..., Any])


def step(
    name: str, fake: Callable[..., Any] = lambda *_: None, mutates: tuple[str, ...] = ()
) -> Callable[[Step], Step]:
    """`fake` takes the step's arguments, and returns empty tensors with its results' strides.

    `mutates` names the tensors that the step writes to; it may return none of its arguments.
    Arguments go by position, and the annotations are the schema. The last one may be a NamedTuple.
    """

    def register(function: Step) -> Step:
        signature = inspect.signature(function)
        *leading, last = signature.parameters.values()
        bundle, count = last.annotation, len(leading)
        bundled = hasattr(bundle, "_fields")
        tail = inspect.signature(bundle).parameters.values() if bundled else [last]

        def flat(wrapped: Callable[..., Any]) -> Callable[..., Any]:
            def call(*given: Any) -> Any:
                return wrapped(*given[:count], bundle(*given[count:]) if bundled else given[count])

            # torch drops a trailing argument that equals its default.
            parameters = [each.replace(default=each.empty) for each in (*leading, *tail)]
            call.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
            return call

        operator = torch.library.custom_op(
            f"mega_adapt::{name}", flat(function), mutates_args=mutates
        )
        operator.register_fake(flat(fake))

        @functools.wraps(function)
        def call(*given: Any) -> Any:
            if not is_compiling():  # the dispatcher costs more than a small kernel
                return function(*given)
            return operator(*given[:-1], *given[-1]) if bundled else operator(*given)

        return cast(Step, call)

    return register
