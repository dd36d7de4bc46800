"""Launches a Triton kernel with little work on the host, where a small kernel's time goes."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .internals import current_device, current_stream, entry_point

Grid = int | tuple[int, ...]
Tensors = tuple[Tensor | None, ...]

_SCALAR_TYPES = (int, float, bool, type(None))


class Launcher:
    """Calls a kernel whose parameters are tensors first, then scalars, and constexprs last.

    Triton compiles a variant for each set of constexprs, of types, and of integers and addresses
    that are multiples of 16 or are 1. It works that out anew at every call; this does so faster.
    Every parameter is given, the first tensor is never None, and all tensors are on its device.
    With `takes_descriptors`, the other tensors may be TMA descriptors, which only Triton can pass.
    """

    def __init__(self, kernel: Any, takes_descriptors: bool = False, **options: Any) -> None:
        self.kernel, self.options, self._takes_descriptors = kernel, options, takes_descriptors
        parameters = inspect.signature(kernel.fn).parameters.values()
        constant = ["constexpr" in str(parameter.annotation) for parameter in parameters]
        if constant != sorted(constant):
            raise TypeError(f"{kernel.fn.__name__} must list its constexpr parameters last.")
        self._parameters, self._constants = len(constant), sum(constant)
        self._variants: dict[tuple[Any, ...], tuple[Callable[..., None], tuple[Any, ...]]] = {}

    def __call__(self, grid: Grid, tensors: Tensors, scalars: tuple[Any, ...]) -> None:
        device = tensors[0].get_device()  # type: ignore[union-attr]
        if device < 0:  # the interpreter
            self._through_triton(grid, tensors, scalars)
            return
        if device != current_device():
            with torch.cuda.device(device):
                return self(grid, tensors, scalars)
        if self._takes_descriptors:
            self._through_triton(grid, tensors, scalars)
            return

        variable = len(scalars) - self._constants
        traits: list[Any] = [device, scalars[variable:]]
        addresses: list[int | None] = []
        for tensor in tensors:
            if tensor is None:
                addresses.append(None)
                traits.append(None)
            else:
                addresses.append(address := tensor.data_ptr())
                traits.append((tensor.dtype,) if address % 16 else tensor.dtype)
        for scalar in scalars[:variable]:
            if type(scalar) is not int:
                traits.append(type(scalar))
            elif -(2**31) <= scalar < 2**31:
                traits.append("one" if scalar == 1 else scalar % 16 == 0)
            else:
                traits.append((scalar < 2**63, scalar % 16 == 0))

        if (variant := self._variants.get(key := tuple(traits))) is None:
            compiled = self._through_triton(grid, tensors, scalars)
            if torch.version.hip is None:  # for AMD, Triton also looks at each tensor's size
                self._variants[key] = entry_point(compiled)
            return
        launch, fixed = variant
        x, y, z = (grid, 1, 1) if isinstance(grid, int) else (*grid, 1, 1)[:3]
        launch(x, y, z, current_stream(device), *fixed, *addresses, *scalars)

    def _through_triton(self, grid: Grid, tensors: Tensors, scalars: tuple[Any, ...]) -> Any:
        variable = scalars[: len(scalars) - self._constants]
        complete = len(tensors) + len(scalars) == self._parameters
        if not complete or any(type(scalar) not in _SCALAR_TYPES for scalar in variable):
            raise TypeError(
                f"{self.kernel.fn.__name__} takes {self._parameters} arguments, and its scalars "
                f"are Python numbers or None; got {len(tensors)} tensors and {scalars}."
            )
        grid = (grid,) if isinstance(grid, int) else grid
        return self.kernel[grid](*tensors, *scalars, **self.options)
