"""Says so when a model is wrapped in something that has no buckets, such as FSDP."""

from collections.abc import Callable
from typing import Any

from ..._engine import Record
from . import GRAD_BUCKETS

_START = GRAD_BUCKETS.record("_ParamAndGradBucketGroup.start_grad_sync")


def noticing(original: Callable[..., None], record: Record) -> Callable[..., None]:
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        from megatron.core.distributed import DistributedDataParallel

        original(self, *args, **kwargs)
        if not isinstance(self, DistributedDataParallel):
            _START.note(f"unused: {type(self).__name__} reduces gradients without these buckets")

    return __init__
