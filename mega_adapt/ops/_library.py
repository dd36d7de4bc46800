"""Registers a step as an operator that torch.compile keeps whole. Eager calls stay plain calls.

    @step("rms_norm", fake=lambda x, weight, eps: torch.empty_like(x))
    def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return kernels_for("norm", x).rms_norm(x, weight, eps)

A step has no derivative: call it from the forward or the backward of an autograd function.
"""

import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any, TypeVar, cast, get_args

import torch
from torch.compiler import is_compiling

from ._collectives import Group

Step = TypeVar("Step", bound=Callable[..., Any])

_groups: list[Group] = []  # an operator cannot take one, so it takes its place in this list


def step(
    name: str, fake: Callable[..., Any] = lambda *_: None, mutates: tuple[str, ...] = ()
) -> Callable[[Step], Step]:
    """`fake` takes the step's arguments, and returns empty tensors with its results' strides.

    `mutates` names the tensors that the step writes to; it may return none of its arguments.
    Arguments go by position, and their annotations are the schema. NamedTuples and a `Group` work.
    """

    def register(function: Step) -> Step:
        parameters, returns = list(_leaves(function)), function.__annotations__["return"]
        is_group = [each.annotation == Group for each in parameters]

        def flat(*given: Any) -> Any:
            return function(*_rebuilt(function, iter(given)))

        flat.__signature__ = inspect.Signature(  # type: ignore[attr-defined]
            [p.replace(annotation=int) if p.annotation == Group else p for p in parameters],
            return_annotation=None if (some := _optional_results(returns)) else returns,
        )
        schema = torch.library.infer_schema(flat, mutates_args=mutates)
        schema = f"{schema.removesuffix('()')}({some})" if some else schema
        operator = torch.library.custom_op(
            f"mega_adapt::{name}", flat, mutates_args=mutates, schema=schema
        )
        operator.register_fake(lambda *given: fake(*_rebuilt(function, iter(given))))

        @functools.wraps(function)
        def call(*given: Any) -> Any:
            if not is_compiling():  # the dispatcher costs more than a small kernel
                return function(*given)
            pairs = zip(_flattened(given), is_group, strict=True)
            return operator(*[_place_of(value) if group else value for value, group in pairs])

        return cast(Step, call)

    return register


@torch.compiler.assume_constant_result
def _place_of(group: Group) -> int:
    """New for each traced call, so the compiler never merges two that look alike."""
    _groups.append(getattr(group, "real_obj", group))  # torch 2.14 traces with a stand-in
    return len(_groups) - 1


def _optional_results(returns: Any) -> str:
    """The schema of a tuple that may hold None, which torch cannot infer."""
    optional = [kind == torch.Tensor | None for kind in get_args(returns)]
    return ", ".join("Tensor" + "?" * each for each in optional) if any(optional) else ""


def _leaves(owner: Any, prefix: str = "") -> Iterator[inspect.Parameter]:
    for each in inspect.signature(owner).parameters.values():
        if hasattr(each.annotation, "_fields"):
            yield from _leaves(each.annotation, f"{prefix}{each.name}_")
        else:  # torch would drop a last argument that equals its default
            yield each.replace(name=prefix + each.name, default=each.empty)


def _flattened(values: tuple[Any, ...]) -> list[Any]:
    named = [isinstance(value, tuple) and hasattr(value, "_fields") for value in values]
    return [
        x for v, deep in zip(values, named, strict=True) for x in (_flattened(v) if deep else [v])
    ]


def _rebuilt(owner: Any, leaves: Iterator[Any]) -> Iterator[Any]:
    for name, kind in owner.__annotations__.items():
        if hasattr(kind, "_fields"):
            yield kind(*_rebuilt(kind, leaves))
        elif name != "return":
            yield _groups[next(leaves)] if kind == Group else next(leaves)
