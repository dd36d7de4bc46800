"""The local sum that ends a reduce-scatter with fp32 accumulation."""

from collections.abc import Callable
from typing import Any

from ...dispatch import takes
from ...ops import _buckets

_KEY = "grad_buckets/_ReduceScatterWithFP32AccumulationWorkHandle.wait"


def in_one_pass(original: Callable[..., None]) -> Callable[..., None]:
    def wait(self: Any) -> None:
        received, out = self.all_to_all_output_tensor, self.output_tensor
        reason = _buckets.unsupported(received, out)
        if received.numel() != out.numel() * self.world_size:
            reason = "the output is not one shard of the input"
        if not takes(_KEY, reason):
            return original(self)
        if self.all_to_all_handle is not None:
            self.all_to_all_handle.wait()
        _buckets.sum_rows(received.view(self.world_size, out.numel()), out)

    return wait
