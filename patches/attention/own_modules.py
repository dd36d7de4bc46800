"""Attention through the layer's own softmax and dropout, for code that hooks or changes them.

This serves the calls that Megatron's forward cannot take. It makes no collective, so one rank may
come here alone.
"""

import contextlib
import functools
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from ...ops.attention import unfused
from ...ops.attention.context_parallel import Sharding
from ...ops.attention.masks import Mask
from .._megatron import bypass
from .._megatron.overrides import overriding
from .call import Call, megatrons_softmax

_SOFTMAX = ("FusedScaleMaskSoftmax",)


def why_called(module: Any) -> str | None:
    """Why no fused kernel may stand for these two modules."""
    softmax, dropout = module.scale_mask_softmax, module.attention_dropout
    if type(softmax).__name__ not in _SOFTMAX or type(dropout) is not torch.nn.Dropout:
        return "its scale_mask_softmax or attention_dropout was replaced"
    if not is_compiling():
        return (
            bypass.why_other_class(softmax, _SOFTMAX)
            or bypass.why_not_modules([softmax, dropout])
            or bypass.why_not_function(softmax.mask_func, "the softmax's mask_func")
        )
    if "forward" in softmax.__dict__ or "forward" in dropout.__dict__:
        return "the forward of its scale_mask_softmax or attention_dropout was replaced"
    return bypass.why_hooked([softmax, dropout]) or _why_traced(type(softmax), softmax.mask_func)


@torch.compiler.assume_constant_result
def _why_traced(kind: type, mask_function: Any) -> str | None:
    """The compiler calls this once, and does not trace it."""
    if is_compiling():  # under torch.export
        return None
    return (
        bypass.why_not(kind, "forward")
        or bypass.why_not(torch.nn.Dropout, "forward")
        or bypass.why_not_function(mask_function, "the softmax's mask_func")
    )


def attention(
    module: Any,
    call: Call,
    mask: Mask,
    sharding: Sharding | None,
    heads: int,
    random_stream: contextlib.AbstractContextManager[None],
) -> Tensor:
    """With a `sharding`, the call has this rank's share of the `heads`."""
    inner = megatrons_softmax(module)
    # Layer scaling divides the scores by a number, and the softmax multiplies them by it.
    bias = call.bias if call.bias is None else call.bias / (getattr(inner, "scale", None) or 1)
    softcap = getattr(module, "softcap", None) or 0
    scores = unfused.scores_of(call.query, call.key, module.softmax_scale, bias, softcap)
    scores, hidden = scores.to(call.query.dtype), mask.as_tensor()
    if sharding is not None:  # a hook may hold something for each head, as ALiBi's does
        among_all = functools.partial(sharding.among_all_heads, heads=heads)
        scores, hidden = among_all(scores), hidden if hidden.size(1) == 1 else among_all(hidden)
    # Our mask says everything. Apex's causal softmax and an older release's window would drop it.
    by_the_mask = {"window_size": None, "scaled_masked_softmax_fusion": False}
    with contextlib.nullcontext() if inner is None else overriding(inner, **by_the_mask):
        weights = module.scale_mask_softmax(scores.contiguous(), hidden, module.softmax_offset)
    with random_stream:
        weights = module.attention_dropout(weights)
    if sharding is not None:
        weights = sharding.my_heads(weights, 1)
    return unfused.weighted_sum(weights.to(call.value.dtype), call.value)
