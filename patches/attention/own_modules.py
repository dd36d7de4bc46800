"""Attention through the layer's own softmax and dropout, for code that hooks or changes them.

This serves the calls that Megatron's forward cannot take. It makes no collective, so one rank may
come here alone.
"""

import contextlib
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from ...ops.attention import unfused
from ...ops.attention.context_parallel import Sharding
from ...ops.attention.masks import CAUSAL, Mask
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
    scores = scores.to(call.query.dtype)
    hidden, told = (mask.as_tensor(), {}) if inner is None else _as_megatron_takes(mask)
    if sharding is not None:  # a hook may hold something for each head, as ALiBi's does
        scores = sharding.among_all_heads(scores, heads)
        if hidden is not None and hidden.size(1) > 1:
            hidden = sharding.among_all_heads(hidden, heads)
    with overriding({} if inner is None else inner, **told):
        weights = module.scale_mask_softmax(scores.contiguous(), hidden, module.softmax_offset)
    with random_stream:
        weights = module.attention_dropout(weights)
    if sharding is not None:
        weights = sharding.my_heads(weights, 1)
    return unfused.weighted_sum(weights.to(call.value.dtype), call.value)


def _as_megatron_takes(mask: Mask) -> tuple[Tensor | None, dict[str, Any]]:
    """The tensor to call its softmax with, and the attributes that it must have meanwhile."""
    from megatron.core.transformer.enums import AttnMaskType

    # Apex's causal softmax drops a tensor, and so does an older release's window.
    told = {"scaled_masked_softmax_fusion": False, "window_size": None}
    if mask.hidden is not None or mask.documents is not None or mask.queries != mask.keys:
        return mask.as_tensor(), told
    if mask.is_implicit():
        kind = AttnMaskType.causal if mask.window == CAUSAL else AttnMaskType.no_mask
        return None, {**told, "attn_mask_type": kind}
    window = tuple(mask.keys if side is None else side for side in mask.window)
    return None, {**told, "window_size": window}
