"""The local sum that ends a reduce-scatter with fp32 accumulation."""

import copy
from collections.abc import Callable
from typing import Any

from ..._engine import Record
from ...ops import buckets as _buckets
from .._megatron import verify
from .._megatron.difference import sum_difference, tolerance


def in_one_pass(original: Callable[..., None], record: Record) -> Callable[..., None]:
    def wait(self: Any) -> None:
        received, out = self.all_to_all_output_tensor, self.output_tensor
        reason = _buckets.unsupported(received, out)
        if received.numel() != out.numel() * self.world_size:
            reason = "the output is not one shard of the input"
        if not record.takes(reason):
            return original(self)
        if self.all_to_all_handle is not None:
            self.all_to_all_handle.wait()
        twin = None
        if verify.is_due(record, type(self)):
            twin = copy.copy(self)
            twin.all_to_all_handle, twin.output_tensor = None, out.clone()
            original(twin)
        _buckets.sum_rows(received.view(self.world_size, out.numel()), out)
        if twin is not None:
            found = sum_difference(out, twin.output_tensor)
            verify.judge(record, "sums", found, tolerance(out.dtype))

    return wait
