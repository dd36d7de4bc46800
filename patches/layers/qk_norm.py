"""Whether the kernel that splits a layer's projection can do the work of its QK norms too."""

import sys
from typing import Any

import torch
from torch import Tensor

from ..._engine import owner
from ...kernels.internals import is_under_torch_fsdp
from ...kernels.layers.options import HeadNorms, Norm
from .._megatron.weight_hooks import wait_for_weights, waits_of
from .serving import megatron
from .without_te.norms import RMSNorm, TERMSNorm

_TE = "transformer_engine.pytorch"


def modules_of(layer: Any) -> list[Any]:
    return [norm for norm in (layer.q_layernorm, layer.k_layernorm) if norm is not None]


def are_absent(layer: Any) -> bool:
    identity, modules = megatron("transformer.attention").IdentityOp, modules_of(layer)
    return all(type(each) is identity and waits_of([each]) is not None for each in modules)


def can_fuse(layer: Any) -> bool:
    modules = modules_of(layer)
    if len(modules) != 2 or not all(map(_is_known, modules)) or waits_of(modules) is None:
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
    wait_for_weights(waits_of(modules) or [])
    return HeadNorms(
        query.weight, key.weight, Norm(float(query.eps), True, bool(query.zero_centered_gamma))
    )


def _is_known(norm: Any) -> bool:
    kind = type(norm)
    home = _TE if kind is getattr(sys.modules.get(_TE), "RMSNorm", None) else __name__
    if (home != _TE and kind not in (RMSNorm, TERMSNorm)) or "forward" in vars(norm):
        return False
    # A library may have replaced the class or a method, to train another kind of norm.
    code = kind, kind.forward, getattr(kind, "op_forward", kind)
    if not all(owner.is_own(each, home) for each in code):
        return False
    sharded = is_under_torch_fsdp(norm) or hasattr(norm.weight, "__fsdp_param__")
    return type(norm.weight) is torch.nn.Parameter and not sharded
