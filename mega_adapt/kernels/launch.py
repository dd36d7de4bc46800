"""Launches a Triton kernel with little work on the host, where a small kernel's time goes."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .internals import current_device, current_stream, entry_point

Grid = int | tuple[int, ...]
Tensors = tuple[Any, ...]

_SCALAR_TYPES = (int, float, bool, type(None))


class Launcher:
    """Calls a kernel whose parameters are tensors first, then scalars, and constexprs last.

    Triton compiles a variant for each set of constexprs, of types, and of integers and addresses
    that are multiples of 16 or are 1. It works that out anew at every call; this does so faster.
    Every parameter is given, the first tensor is never None, and all tensors are on its device.
    The other tensors may be TMA descriptors.
    """

    def __init__(self, kernel: Any, **options: Any) -> None:
        self.kernel, self.options = kernel, options
        parameters = inspect.signature(kernel.fn).parameters.values()
        constant = ["constexpr" in str(parameter.annotation) for parameter in parameters]
        if constant != sorted(constant):
            raise TypeError(f"{kernel.fn.__name__} must list its constexpr parameters last.")
        self._parameters, self._constants = len(constant), sum(constant)
        self._variants: dict[tuple[Any, ...], tuple[Callable[..., None], tuple[Any, ...]]] = {}

    def __call__(self, grid: Grid, tensors: Tensors, scalars: tuple[Any, ...]) -> None:
        device = tensors[0].get_device()
        if device < 0:  # the interpreter
            self._through_triton(grid, tensors, scalars)
            return
        if device != current_device():
            with torch.cuda.device(device):
                return self(grid, tensors, scalars)

        variable = len(scalars) - self._constants
        traits: list[Any] = [device, scalars[variable:]]
        addresses: list[Any] = []
        for tensor in tensors:
            if tensor is None:
                addresses.append(None)
                traits.append(None)
            elif isinstance(tensor, Tensor):
                addresses.append(address := tensor.data_ptr())
                traits.append((tensor.dtype,) if address % 16 else tensor.dtype)
            else:  # the entry point encodes a descriptor itself
                addresses.append(tensor)
                traits.append((tensor.base.dtype, *tensor.block_shape))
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
