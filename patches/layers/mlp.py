"""An MLP's activation, as a kernel whose result the second linear layer need not keep."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from ..._engine import Record
from ...kernels.layers import in_torch
from ...kernels.layers.options import Activation
from ...ops.layers.activation import activate, why_no_activation
from ...ops.layers.support import why_unsupported
from .._megatron import bypass
from . import verifying
from .serving import ON_TE, is_traced, megatron, serves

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
_IGNORED = {"padding_mask"}  # by a dense MLP


@functools.cache
def _variations() -> tuple[str, ...]:
    """The fields that clamp, shift or store an activation. Releases keep adding to them."""
    fields = dataclasses.fields(megatron("transformer.transformer_config").TransformerConfig)
    starts = "activation_func_", "glu_", "use_te_activation_func"
    return tuple(field.name for field in fields if field.name.startswith(starts))


def _activation_of(mlp: Any) -> Activation | None:
    config, function = mlp.config, mlp.activation_func
    if function is not config.activation_func or function not in (F.silu, F.gelu):
        return None
    return _ACTIVATIONS.get((function, config.gated_linear_unit, config.bias_activation_fusion))


def _why_stock(mlp: Any, x: Tensor, per_token_scale: Any, options: dict[str, Any]) -> str | None:
    own = megatron("tensor_parallel.layers").RowParallelLinear
    if not any(isinstance(each, own) for each in mlp.linear_fc2.modules()):  # or in an adapter
        return ON_TE
    if per_token_scale is not None:
        return "not needed: Megatron fuses an expert's activation with its weights"
    for name in options.keys() - _IGNORED:
        return f"the call sets {name}, which we do not implement"
    for name in _variations():
        if getattr(mlp.config, name):
            return f"{name} is set"
    if _activation_of(mlp) is None:
        return "the activation is neither torch's silu nor its gelu"
    return why_unsupported(x)


def with_our_activation(original: Callable[..., Any], record: Record) -> Callable[..., Any]:
    def forward(
        self: Any, hidden_states: Tensor, per_token_scale: Any = None, **options: Any
    ) -> Any:
        if is_traced(record) or not serves(
            record,
            _why_stock(self, hidden_states, per_token_scale, options)
            or bypass.why_not_body(original, self),
        ):
            return original(self, hidden_states, per_token_scale, **options)
        activation: Any = _activation_of(self)
        x, bias = self.linear_fc1(hidden_states)
        if reason := why_no_activation(x, bias, activation):  # a hook or an adapter changed it
            record.note(f"torch used: {reason}")
            return self.linear_fc2(in_torch.activate(x, bias, activation))
        verifying.check(record, activate, in_torch.activate, (x, bias), activation)
        return self.linear_fc2(activate(x, bias, activation))

    return forward
