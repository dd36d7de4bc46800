"""Whether the kernel that splits a layer's projection can do the work of its QK norms too."""

import sys
from typing import Any

import torch
from torch import Tensor

from ...kernels.internals import is_under_torch_fsdp
from ...kernels.layers.options import HeadNorms, Norm
from .._megatron import bypass
from .serving import megatron
from .without_te.norms import RMSNorm, TERMSNorm

_TE = "transformer_engine.pytorch"
_OPERATION = "fuser_forward", "fuser_backward"  # what Transformer Engine's fuser calls of a norm


def modules_of(layer: Any) -> list[Any]:
    return [norm for norm in (layer.q_layernorm, layer.k_layernorm) if norm is not None]


def are_absent(layer: Any) -> bool:
    identity, modules = megatron("transformer.attention").IdentityOp, modules_of(layer)
    return all(type(each) is identity for each in modules) and not bypass.why_not_modules(modules)


def can_fuse(layer: Any) -> bool:
    modules = modules_of(layer)
    if len(modules) != 2 or not all(map(_is_known, modules)) or bypass.why_not_modules(modules):
        return False
    query, key = modules
    alike = (query.eps, query.zero_centered_gamma) == (key.eps, key.zero_centered_gamma)
    fit = query.weight.shape == key.weight.shape == (layer.hidden_size_per_attention_head,)
    return alike and fit and query.eps is not None


def fused(layer: Any, joined: Tensor) -> HeadNorms | None:
    """What the kernel needs, if it is to stand in for both modules."""
    if not can_fuse(layer):
        return None
    query, key = modules = modules_of(layer)
    if any((m.weight.dtype, m.weight.device) != (joined.dtype, joined.device) for m in modules):
        return None
    bypass.wait_for_weights(modules)
    return HeadNorms(
        query.weight, key.weight, Norm(float(query.eps), True, bool(query.zero_centered_gamma))
    )


def _is_known(norm: Any) -> bool:
    if type(norm) not in (RMSNorm, TERMSNorm, getattr(sys.modules.get(_TE), "RMSNorm", None)):
        return False
    if bypass.why_other_class(norm, ("RMSNorm", "TERMSNorm")) or bypass.why_not(norm, *_OPERATION):
        return False
    sharded = is_under_torch_fsdp(norm) or hasattr(norm.weight, "__fsdp_param__")
    return type(norm.weight) is torch.nn.Parameter and not sharded
