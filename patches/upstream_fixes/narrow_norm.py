"""Without Transformer Engine or Apex, stock takes the norm of 16-bit gradients in 16 bits.

The precision-aware optimizer has such gradients, and clips by that norm. Every release does this.
"""

from collections.abc import Callable
from typing import Any

import torch

from ..._engine import Record


def in_fp32(original: Callable[..., Any], record: Record) -> Callable[..., Any]:
    def local_multi_tensor_l2_norm(size: Any, flag: Any, lists: Any, *args: Any) -> Any:
        if any(each.itemsize < 4 for tensors in lists for each in tensors) and record.takes():
            lists = [[each.norm(dtype=torch.float32) for each in tensors] for tensors in lists]
        return original(size, flag, lists, *args)

    return local_multi_tensor_l2_norm
