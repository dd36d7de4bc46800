"""A dense MLP: norm, GEMM, activation, GEMM."""

from collections.abc import Callable
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from ..._engine import NotNeeded, Record
from ...kernels.activation.options import Activation
from ...ops._device import why_unsupported
from ...ops.linear.description import InputActivation, Relay
from .._megatron.linear_call import Projected
from .._megatron.options import why_unserved
from .._megatron.tape import NO_TAPE, Part, Slot, Tape
from .projection import activate_and_project, project

# By the function, `gated_linear_unit` and `bias_activation_fusion`, whose GELU is the tanh formula.
_ACTIVATIONS = {
    (F.silu, True, True): Activation("silu", gated=True),
    (F.silu, True, False): Activation("silu", gated=True),
    (F.silu, False, False): Activation("silu", gated=False),
    (F.gelu, True, True): Activation("gelu_tanh", gated=True),
    (F.gelu, False, True): Activation("gelu_tanh", gated=False),
    (F.gelu, True, False): Activation("gelu", gated=True),
    (F.gelu, False, False): Activation("gelu", gated=False),
}
_SERVED = frozenset(
    {"linear_fc1", "linear_fc2", "activation_func", "gated_linear_unit", "add_bias_linear"}
    | {"bias_activation_fusion", "use_fused_weighted_squared_relu"}
)
_IGNORED = {"padding_mask"}  # by a dense MLP


def mlp_block(
    record: Record, mlp: Any, x: Tensor, norm: Any = None, tape: Tape = NO_TAPE
) -> Projected:
    """For backward it keeps x and `preact`, and neither the norm's result nor the activation's."""
    relay = Relay() if tape is NO_TAPE else None  # a tape may part the two layers
    first, last = Slot(tape, Part.PREACT, relay), Slot(tape, Part.OUTPUT, relay)
    preact, inner_bias, residual = project(record, mlp.linear_fc1, x, norm, first)
    activation = InputActivation(inner_bias, _activation_of(mlp))
    output, bias, _ = activate_and_project(record, mlp.linear_fc2, preact, activation, last)
    return Projected(output, bias, residual)


def why_no_mlp_block(mlp: Any, x: Tensor, original: Any = None) -> str | None:
    if _activation_of(mlp) is None:
        return "the activation is neither torch's silu nor its gelu"
    return why_unsupported(x) or why_unserved(mlp, _SERVED, original)


def _activation_of(mlp: Any) -> Any:
    config, function = mlp.config, mlp.activation_func
    if function is not config.activation_func or function not in (F.silu, F.gelu):
        return None
    return _ACTIVATIONS.get((function, config.gated_linear_unit, config.bias_activation_fusion))


def without_its_layer(original: Callable[..., Any], record: Record) -> Callable[..., Any]:
    """For a shared expert, or where the layer's own code must call its MLP."""

    def why_stock(mlp: Any, x: Tensor, per_token_scale: Any, call: dict[str, Any]) -> str | None:
        if per_token_scale is not None:
            return NotNeeded("Megatron fuses an expert's activation with its weights")
        for name in call.keys() - _IGNORED:
            return f"the call sets {name}, which we do not implement"
        return why_no_mlp_block(mlp, x, original)

    def forward(self: Any, hidden_states: Tensor, per_token_scale: Any = None, **call: Any) -> Any:
        if not record.takes(why_stock(self, hidden_states, per_token_scale, call)):
            return original(self, hidden_states, per_token_scale, **call)
        return mlp_block(record, self, hidden_states)[:2]

    return forward
