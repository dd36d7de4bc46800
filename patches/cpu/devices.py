"""Sends every torch call that names a CUDA device to the CPU."""

from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode


def _on_cpu(device: Any) -> Any:
    # A tuple, since torch 2.8 cannot compile a union here.
    if type(device) is int or (
        isinstance(device, (str, torch.device)) and str(device).startswith("cuda")
    ):
        return "cpu"
    return device


class CudaOnCpu(TorchFunctionMode):
    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = dict(kwargs or {})
        name = getattr(func, "__name__", "")
        if name in ("cuda", "pin_memory"):
            return args[0]
        if name == "record_stream":
            return None
        if name == "type" and len(args) == 1 and not kwargs:
            # Megatron's optimizers tell precisions apart by these names.
            return f"torch.cuda.{func(*args).rpartition('.')[2]}"
        if name == "type" and len(args) > 1 and isinstance(args[1], str):
            args = (args[0], args[1].replace("torch.cuda.", "torch."), *args[2:])
        if name == "to" and len(args) > 1:
            args = (args[0], _on_cpu(args[1]), *args[2:])
        if name == "all_to_all_single":  # Megatron makes lists of these only as they leave a GPU
            for sizes in "output_split_sizes", "input_split_sizes":
                if isinstance(kwargs.get(sizes), torch.Tensor):
                    kwargs[sizes] = kwargs[sizes].tolist()
        if "device" in kwargs:
            kwargs["device"] = _on_cpu(kwargs["device"])
        if kwargs.get("pin_memory"):
            kwargs["pin_memory"] = False
        return func(*args, **kwargs)


class AsIfOnCuda(TorchFunctionMode):
    """Every tensor says `is_cuda`, except those that are made from a result of `cpu()`."""

    def __init__(self) -> None:
        super().__init__()
        self._on_host: dict[int, Any] = {}

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        on_host = bool(args) and id(args[0]) in self._on_host
        if getattr(func, "__self__", None) is torch.Tensor.is_cuda:
            return not on_host
        result = func(*args, **kwargs or {})
        if isinstance(result, torch.Tensor) and (on_host or func is torch.Tensor.cpu):
            self._on_host[id(result)] = result
        return result
