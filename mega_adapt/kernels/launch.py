"""Launches a kernel with little work on the host, which is what a small shard's time goes on."""

from collections.abc import Callable
from typing import Any

import torch

_MOST_REMEMBERED = 256


def bare_launch(compiled: Any) -> Callable[..., None]:
    """`compiled[programs, 1, 1]`, given the stream, and without the hooks of Triton's profiler."""
    run, function, metadata = compiled.run, compiled.function, compiled.packed_metadata

    def launch(programs: int, stream: int, addresses: list[Any], scalars: tuple[Any, ...]) -> None:
        run(programs, 1, 1, stream, function, metadata, None, None, None, *addresses, *scalars)

    return launch


class Launcher:
    """Calls a Triton kernel whose parameters are tensors first, then scalars.

    At every call, Triton works out from each argument which compiled variant it needs. That
    depends only on the tensors' types and alignments and on the scalars, so it is remembered.
    """

    def __init__(self, kernel: Any, **options: Any) -> None:
        self._kernel, self._options = kernel, options
        self._variants: dict[tuple[Any, ...], Callable[..., None]] = {}

    def __call__(
        self, programs: int, tensors: tuple[torch.Tensor | None, ...], scalars: tuple[Any, ...]
    ) -> None:
        device = tensors[0].get_device()  # type: ignore[union-attr]
        if device < 0:  # the interpreter
            self._kernel[(programs,)](*tensors, *scalars, **self._options)
            return
        if device != torch._C._cuda_getDevice():
            with torch.cuda.device(device):
                return self(programs, tensors, scalars)

        addresses: list[int | None] = []
        traits: list[Any] = [device, scalars]
        for tensor in tensors:
            if tensor is None:
                addresses.append(None)
                traits.append(None)
            else:
                addresses.append(address := tensor.data_ptr())
                traits.append((tensor.dtype, address % 16))
        key = tuple(traits)
        if (launch := self._variants.get(key)) is not None:
            return launch(programs, torch._C._cuda_getCurrentRawStream(device), addresses, scalars)
        if len(self._variants) == _MOST_REMEMBERED:  # a scheduled z_loss is a new key every step
            self._variants.clear()
        compiled = self._kernel[(programs,)](*tensors, *scalars, **self._options)
        self._variants[key] = bare_launch(compiled)
