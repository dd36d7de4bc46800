"""Two gradients that the linear layers of Transformer Engine 2.21 drop. Our stand-ins keep both.

It computes a bias's gradient inside the weight's GEMM, which a frozen weight skips. And with
`return_layernorm_output_gathered`, it ignores what an adapter sends back to the norm.
"""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..._engine import Record
from .._megatron.overrides import overriding


def with_the_bias_gradient(original: Callable[..., Any], record: Record) -> Callable[..., Any]:
    if not _has_te():
        return original

    def forward(self: Any, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        if not ((biases := _biases_left_out(self)) and record.takes()):
            return original(self, x, *args, **kwargs)
        # Detached, so that they count once under fp8 too, where it does compute their gradient.
        with overriding(self, **{name: bias.detach() for name, bias in biases.items()}):
            output, *rest = original(self, x, *args, **kwargs)
        zeros = torch.stack([bias - bias.detach() for bias in biases.values()])
        if len(zeros) > 1:  # each expert's own, for its tokens
            counts = torch.as_tensor(args[0] if args else kwargs["m_splits"], device=x.device)
            zeros = zeros.repeat_interleave(counts, 0, output_size=len(x))
        if isinstance(output, tuple):  # with the norm's output
            return (output[0] + zeros.to(output[0].dtype), *output[1:]), *rest
        return output + zeros.to(output.dtype), *rest

    return forward


def _biases_left_out(layer: Any) -> dict[str, Tensor]:
    if not layer.use_bias or layer.te_return_bias or not torch.is_grad_enabled():
        return {}
    own = dict(layer.named_parameters(recurse=False))
    if any(own[name].requires_grad for name in own if name.startswith("weight")):
        return {}
    count = getattr(layer, "num_gemms", None)
    names = ["bias"] if count is None else [f"bias{index}" for index in range(count)]
    biases = {name: getattr(layer, name) for name in names if name in own}
    return biases if any(bias.requires_grad for bias in biases.values()) else {}


def with_the_norms_gradient_too(original: Callable[..., Any], record: Record) -> Callable[..., Any]:
    """Asks for this rank's part of the norm's output, whose gradient is kept, and gathers that."""
    if not _has_te():
        return original
    project = with_the_bias_gradient(original, record)

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        is_dropped = self.return_layernorm_output_gathered and self.return_layernorm_output
        if not (is_dropped and torch.is_grad_enabled() and record.takes()):
            return project(self, *args, **kwargs)
        with overriding(self, return_layernorm_output_gathered=False):
            results = project(self, *args, **kwargs)
        if not (self.sequence_parallel and self.parallel_mode == "column"):
            return results
        from megatron.core.tensor_parallel import gather_from_sequence_parallel_region as gather

        if self.te_return_bias:
            return *results[:2], gather(results[2], group=self.tp_group)
        (output, normed), bias = results
        return (output, gather(normed, group=self.tp_group)), bias

    return forward


def _has_te() -> bool:
    return bool(getattr(sys.modules["megatron.core.extensions.transformer_engine"], "HAVE_TE", 0))
