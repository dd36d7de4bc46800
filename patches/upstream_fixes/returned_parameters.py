"""A recomputed function may return a parameter, as an MLP does its bias. Every release needs this.

Autograd would make the checkpoint that parameter's origin, and backward would never end.
"""

from collections.abc import Callable
from typing import Any

from torch.nn import Parameter

from ..._engine import Record


def returning_copies(function: Callable[..., Any], record: Record) -> Callable[..., Any]:
    def copied(result: Any) -> Any:
        return result.clone() if isinstance(result, Parameter) and record.takes() else result

    def run(*args: Any, **kwargs: Any) -> Any:
        results = function(*args, **kwargs)
        return tuple(map(copied, results)) if type(results) is tuple else copied(results)

    return run
