"""Lets a linear layer do without its input, where one of our operations can make it again.

The operation's own node in the graph holds all that this takes, and runs after the linear layer's.
"""

import sys
from types import CodeType, FrameType
from typing import Any

from torch import Tensor
from torch.nn.modules import module as _modules

from ...kernels.internals import saved_tensors_are_hooked, version_of

# A call on the stack: its code, its place in that, its globals, and the module whose hooks it runs.
Caller = tuple[CodeType, int, dict[str, Any], Any]
_DEPTH = 18  # from the last norm's kernel up to the model's forward
# Code that has passed a result on to a linear layer before. Its own callers need not be read.
passing_on: set[int] = set()  # by id, since hashing code is slow


def offer(result: Tensor) -> bool:
    """Marks the result's node, whose `recompute(node)` gives the result again."""
    # A hook that packs saved tensors, to offload or checkpoint them, unpacks each only once.
    if (node := result.grad_fn) is None or saved_tensors_are_hooked():
        return False
    node.offered = _identity(result)  # type: ignore[attr-defined]
    node.callers = _callers()  # type: ignore[attr-defined]
    return True


def can_recompute(node: Any, tensor: Tensor) -> bool:
    """Whether this is the result that the node offered, whole and unchanged."""
    offered = getattr(node, "offered", None)
    return offered is not None and offered == _identity(tensor) and not saved_tensors_are_hooked()


def withdraw(node: Any) -> None:
    node.offered = None


def hooked_module(frame: FrameType) -> Any:
    """torch calls a module that has hooks, or any module if there are global ones, from here."""
    is_call = frame.f_code.co_name == "inner" and frame.f_globals is vars(_modules)
    return frame.f_locals["self"] if is_call else None


def _callers() -> dict[int, Caller]:
    """By each frame's id, the innermost first. A frame itself would keep its tensors alive."""
    callers: dict[int, Caller] = {}
    frame: FrameType | None = sys._getframe(3)
    while frame is not None and len(callers) < _DEPTH:
        code = frame.f_code
        module = hooked_module(frame) if code.co_name == "inner" else None
        callers[id(frame)] = code, frame.f_lasti, frame.f_globals, module
        frame = None if id(code) in passing_on else frame.f_back
    return callers


def _identity(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.data_ptr(), version_of(tensor), tensor.shape, tensor.stride()
