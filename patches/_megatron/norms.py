"""Reads a norm module, ours or Transformer Engine's, so that a kernel can do its work."""

from typing import Any

import torch

from ...kernels.internals import is_under_torch_fsdp, own_parameters
from ...kernels.norm.options import Norm
from ...ops.linear.description import InputNorm
from . import bypass
from .modes import megatron

_IS_RMS = {"RMSNorm": True, "TERMSNorm": True, "LayerNorm": False, "TELayerNorm": False}
_HOMES = "mega_adapt.patches.te_compat.", "transformer_engine.pytorch."
_OPERATION = "fuser_forward", "fuser_backward"  # what Transformer Engine's fuser calls of a norm


def are_absent(*modules: Any) -> bool:
    """Whether each is None, or an identity that nobody watches."""
    present = [each for each in modules if each is not None]
    identity = megatron("transformer.identity_op")
    kinds = identity.IdentityOp, identity.IdentityFuncOp
    are_identities = all(type(each) in kinds for each in present)
    return are_identities and not (present and bypass.why_not_modules(present))


def read_norm(module: Any) -> InputNorm | None:
    """None if it must be called. Call `bypass.wait_for_weights` before you use the weights."""
    kind = type(module)
    if kind.__name__ not in _IS_RMS or not kind.__module__.startswith(_HOMES):
        return None
    if bypass.why_not_modules([module]) or bypass.why_not(module, *_OPERATION):
        return None
    held, is_rms = own_parameters(module), _IS_RMS[kind.__name__]
    weights = (held.get("weight"), held.get("bias"))[: 2 - is_rms]
    if module.eps is None or not are_whole(module, *weights):
        return None
    options = Norm(float(module.eps), is_rms, bool(module.zero_centered_gamma))
    return InputNorm(held["weight"], None if is_rms else held["bias"], options)


def are_whole(module: Any, *weights: Any) -> bool:
    """Whether these are plain parameters, which no FSDP takes away between uses."""
    plain = all(type(w) is torch.nn.Parameter and not hasattr(w, "__fsdp_param__") for w in weights)
    return plain and not is_under_torch_fsdp(module)
