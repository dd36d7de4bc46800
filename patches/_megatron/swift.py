"""The parts of ms-swift's model that we have read, and that change nothing of what we skip."""

import sys
from typing import Any

from ..._engine import lookup, owner
from ..._engine.fingerprint import fingerprint

ROUTER, MODEL = "mcore_bridge.model.modules.topk_router", "mcore_bridge.model.gpt_model"
# In mcore-bridge 1.6.5.
_READ = {
    (ROUTER, "TopKRouter"): "18b3053d",
    (MODEL, "GPTModel._postprocess"): "74b2b8b4",
    (MODEL, "GPTModel._forward_output_layer"): "4b5d5f77",
}
_OVERRIDDEN = {"__init__", "routing", "_apply_expert_bias"}


def is_plain_router(router: Any) -> bool:
    """Without a bias for images, or a frozen one, its class routes as Megatron's does."""
    kind = type(router)
    if kind.__module__ != ROUTER or not _is_read(ROUTER, kind.__name__):
        return False
    methods = {name: value for name, value in vars(kind).items() if callable(value)}
    as_written = all(owner.author(value) == ROUTER for value in methods.values())
    on_instance = any(callable(getattr(kind, name, None)) for name in vars(router))
    extras = router.expert_bias_vl is not None or getattr(router, "frozen_expert_bias", False)
    return as_written and methods.keys() == _OVERRIDDEN and not (on_instance or extras)


def only_hands_on_logits(frame: Any) -> bool:
    """Whether this caller of the loss is its model, which neither keeps nor edits them."""
    if (frame.f_globals.get("__name__"), frame.f_code.co_name) != (MODEL, "_postprocess"):
        return False
    projects = getattr(frame.f_locals["self"]._forward_output_layer, "__func__", None)
    written = lookup.attribute(sys.modules[MODEL], "GPTModel._forward_output_layer")
    is_read = all(_is_read(*each) for each in _READ if each[0] == MODEL)
    return is_read and projects is written and owner.author(written) == MODEL


def _is_read(module: str, name: str) -> bool:
    return fingerprint(module, name, ()) == _READ.get((module, name))
