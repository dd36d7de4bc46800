"""What a function that Megatron checkpoints will run. It is a closure, in every release."""

import contextlib
import functools
import inspect
from typing import Any

from torch.nn import Module

_WRAPPED = "function", "forward_func", "custom_forward"  # as we, ms-swift and Megatron name it


def variables_of(function: Any) -> dict[str, Any]:
    """Those of the innermost closure, if others only wrap it. A method's object is `self`."""
    if isinstance(function, functools.partial):
        given = {f"argument {index}": each for index, each in enumerate(function.args)}
        return given | variables_of(function.func)
    if isinstance(owner := getattr(function, "__self__", function), Module):
        return {"self": owner}
    held = {}
    if inspect.isfunction(function):
        cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        for name, cell in cells:
            with contextlib.suppress(ValueError):  # the variable has no value yet
                held[name] = cell.cell_contents
    wrapped = next((held[name] for name in _WRAPPED if name in held), None)
    return held if wrapped is None or "self" in held else variables_of(wrapped)


def span_of(variables: dict[str, Any]) -> list[Module] | None:
    """The layers, if the function runs a part of a block."""
    layers = getattr(variables.get("self"), "layers", None)
    if layers is None or not {"start", "end"} <= variables.keys():
        return None
    return [
        layers[index] for index in range(variables["start"], min(variables["end"], len(layers)))
    ]


def modules_run_by(function: Any) -> list[Module]:
    variables = variables_of(function)
    if (span := span_of(variables)) is not None:
        return span
    modules = [each for each in variables.values() if isinstance(each, Module)]
    if isinstance(function, functools.partial) or not isinstance(variables.get("self"), Module):
        return modules
    owner = variables["self"]
    is_closure = inspect.isfunction(function)  # attention's recomputes only its core
    return [getattr(owner, "core_attention", owner) if is_closure else owner]
