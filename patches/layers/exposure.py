"""Whether the user's code can have seen a tensor between our kernel and a linear layer.

It may have changed it through `.data` or a kernel of its own, which leaves no trace. The tensor has
passed through the calls that returned it and the calls that brought it here, so we read the stack.
"""

import functools
import sys
from types import FrameType
from typing import Any

from ...ops.layers.recompute import Caller, hooked_module, passing_on
from .._megatron import bypass

_MODELS = "megatron.core.", "mega_adapt.patches."
_MACHINERY = "mega_adapt.", "torch.", "contextlib.", "functools."
_MOE = "megatron.core.transformer.moe."  # its router sees a shared expert's input, and keeps it


def why_exposed(callers: dict[int, Caller]) -> str | None:
    """`callers` were on the stack when the tensor was made."""
    hooked: list[Any] = []
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if (is_model := _is_model(module := frame.f_globals.get("__name__", ""))) is None:
            return f"it passed through {module}"
        # The call that had the tensor made, and now passes it on, has moved on in its code.
        then = callers.get(id(frame)) if is_model else None
        if then and then[0] is frame.f_code and then[1] < frame.f_lasti:
            passing_on.add(id(frame.f_code))
            break
        if not is_model and (called := hooked_module(frame)) is not None:
            hooked.append(called)
        frame = frame.f_back
    for caller in callers.values():
        if frame is not None and caller is then:
            return bypass.why_hooked(hooked) if hooked else None
        if _is_model(module := caller[2].get("__name__", "")) is None:
            return f"it passed through {module}"
        if caller[3] is not None:
            hooked.append(caller[3])
    return "it was made in another call"


@functools.cache
def _is_model(module: str) -> bool | None:
    """False for what calls modules and functions, and None for code that we do not know."""
    if f"{module}.".startswith(_MODELS):
        return None if module.startswith(_MOE) else True
    return False if f"{module}.".startswith(_MACHINERY) else None
