"""One of a block's linear layers, with the norm or the activation before it.

It runs as our op if we can read the module, and otherwise the module is called. So a hook or an
unknown adapter costs the user what that one layer would have saved.
"""

import functools
from typing import Any

from torch import Tensor

from ..._engine import Record
from ...kernels.activation import in_torch as activation_twin
from ...ops.activation import activate, why_no_activation
from ...ops.linear.description import InputActivation
from .._megatron import verify
from .._megatron.linear_call import Projected, run_linear
from .._megatron.norms import are_absent, read_norm
from .._megatron.tape import NO_SLOT, Slot


def project(
    record: Record, module: Any, x: Tensor, norm: Any = None, slot: Slot = NO_SLOT
) -> Projected:
    """`module(norm(x))`. Transformer Engine's layers have their norm inside, and none before."""
    if are_absent(norm):
        return run_linear(record, module, x, slot) or _called(module, x, slot)
    if before := read_norm(norm):
        fused = run_linear(record, module, x, slot, before, norm)
        return fused or _called(module, norm(x), slot, x)
    return project(record, module, norm(x), None, slot)._replace(residual=x)


def activate_and_project(
    record: Record, module: Any, x: Tensor, before: InputActivation, slot: Slot
) -> Projected:
    if fused := run_linear(record, module, x, slot, before):
        return fused
    ours, twin = (
        functools.partial(_activate, f, before) for f in (activate, activation_twin.activate)
    )
    if reason := why_no_activation(x, *before):  # a hook or an adapter has changed it
        record.note(f"torch used: {reason}")
        ours = twin
    elif verify.is_due(record, module):
        verify.compare(record, ours, twin, (x, before.bias))
    return _called(module, ours(x, before.bias), slot)


def _called(module: Any, x: Tensor, slot: Slot, residual: Tensor | None = None) -> Projected:
    slot.tape.calls_other_code(slot.part, on=[x])
    output, bias = module(x)
    return Projected(output, bias, x if residual is None else residual)


def _activate(function: Any, before: InputActivation, x: Tensor, bias: Tensor | None) -> Any:
    return function(x, bias, before.options)
