"""The optimizer's `fully_reshardable` format, in a model whose buckets are padded, up to 0.19.

Stock gathers the state without the padding between the buckets, and cuts each parameter out of
that by offsets which include it. So after the first bucket, it saves other parameters' state.
"""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..._engine import Record
from .._megatron.overrides import overriding


def put_back(original: Callable[..., Any], record: Record) -> Callable[..., Any]:
    if "missing_elems_num" not in inspect.unwrap(original).__code__.co_varnames:
        return original

    def sharded_param_state_fully_reshardable(self: Any, *args: Any, **kwargs: Any) -> Any:
        gather = self.get_parameter_state_dp_zero

        def gather_with_padding(*args: Any, **kwargs: Any) -> Any:
            state = gather(*args, **kwargs)
            for index, buffer in enumerate(self.buffers if state and record.takes() else ()):
                for tensors in state[index].values():
                    for name in [name for name in tensors if isinstance(tensors[name], Tensor)]:
                        tensors[name] = _padded(tensors[name], buffer.buckets)
            return state

        with overriding(self, get_parameter_state_dp_zero=gather_with_padding):
            return original(self, *args, **kwargs)

    return sharded_param_state_fully_reshardable


def _padded(whole: Tensor, buckets: list[Any]) -> Tensor:
    if all(each.grad_data.numel() == each.numel_unpadded for each in buckets[:-1]):
        return whole
    parts = zip(whole.split([each.numel_unpadded for each in buckets]), buckets, strict=True)
    return torch.cat([pad(part, (0, each.grad_data.numel() - len(part))) for part, each in parts])
