"""A trainer's wrapper of a linear layer, wherever it is called."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from ..._engine import Record
from .._megatron.adapters import record_of
from .._megatron.linear_call import refuse_to_leave_alone, run_linear

_MORE = "the call has further arguments, as those of experts and routers do"


def as_one_op(original: Callable[..., Any], record: Record) -> Callable[..., Any]:
    def forward(self: Any, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        if record_of(self) is not record:
            record.takes(f"we do not know the class {type(self).__name__}")
        elif args or kwargs:
            refuse_to_leave_alone(record, self, _MORE)
            record.takes(_MORE)
        elif fused := run_linear(record, self, x):
            return fused[:2]
        return original(self, x, *args, **kwargs)

    return forward
