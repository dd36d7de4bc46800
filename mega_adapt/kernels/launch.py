"""Launches a kernel with little work on the host, which is what a small shard's time goes on."""

from typing import Any

import torch

_MOST_REMEMBERED = 256


class Launcher:
    """Calls a Triton kernel whose parameters are tensors first, then scalars.

    At every call, Triton works out from each argument which compiled variant it needs. That
    depends only on the tensors' types and alignments and on the scalars, so it is remembered.
    """

    def __init__(self, kernel: Any, **options: Any) -> None:
        self._kernel, self._options = kernel, options
        self._variants: dict[tuple[Any, ...], Any] = {}

    def __call__(
        self, programs: int, tensors: tuple[torch.Tensor | None, ...], scalars: tuple[Any, ...]
    ) -> None:
        device = tensors[0].get_device()  # type: ignore[union-attr]
        if device < 0:  # the interpreter
            self._kernel[(programs,)](*tensors, *scalars, **self._options)
            return
        if device != torch.cuda.current_device():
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
        variant = self._variants.get(key)
        if variant is not None:
            variant[programs, 1, 1](*addresses, *scalars)
            return
        if len(self._variants) == _MOST_REMEMBERED:  # a scheduled z_loss is a new key every step
            self._variants.clear()
        self._variants[key] = self._kernel[(programs,)](*tensors, *scalars, **self._options)
