"""Transformer Engine's graphs of `moe_router` and `moe_preprocess`, which end inside an MoE layer.

What they hand on suits only stock's experts. So the graph of a layer that we serve ends where that
layer begins, and our whole pass follows each replay.
"""

import weakref
from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from torch import Tensor

from ..._engine import Record
from .._megatron import bypass
from .._megatron.modes import megatron

_RESUME = "_te_cuda_graph_resume"
# With these, a replay lacks an input of the layer, or a schedule calls the layer's stages itself.
_IN_THE_WAY = (
    *("overlap_moe_expert_parallel_comm", "moe_shortcut_connection"),
    *("moe_num_hash_layers", "enable_mhc_connections"),
)

# By their last ordinary call. A capture cannot judge, as its warm-up hooks every module.
_served: weakref.WeakSet[Any] = weakref.WeakSet()


def _are_on(config: Any) -> bool:
    if config.cuda_graph_impl != "transformer_engine":
        return False
    parts = getattr(config, "cuda_graph_modules", None) or config.cuda_graph_scope or ()
    return any("moe_" in str(part) for part in parts)


def _is_capturing(layer: Any) -> bool:
    return layer.training and megatron("transformer.cuda_graphs").is_graph_capturing()


def _routes_with_other_ranks(layer: Any) -> bool:
    config, groups = layer.config, (layer.router.tp_cp_group, layer.token_dispatcher.tp_ep_group)
    return (
        any(dist.get_world_size(group) > 1 for group in groups)
        or "global_aux_loss" in config.moe_router_load_balancing_type
        or config.dynamic_context_parallel
    )


def why_stock(layer: Any) -> str | None:
    config = layer.config
    if not _are_on(config):
        return None
    if not hasattr(layer, _RESUME):
        return "before megatron-core 0.21, partial CUDA graphs run the layer's stages one by one"
    for name in _IN_THE_WAY:
        if getattr(config, name, None):
            return f"{name} is set, with CUDA graphs of moe_router"
    if config.recompute_granularity == "selective" and "layernorm" in config.recompute_modules:
        return "norms are recomputed, with CUDA graphs of moe_router"
    # A warm-up repeats the graph's part alone. If a hook gave one rank stock's graph, that rank
    # would wait in collectives that the others never reach.
    if _routes_with_other_ranks(layer):
        return "routing involves other ranks, with CUDA graphs of moe_router"
    if _is_capturing(layer) or not layer.te_cuda_graph_tensor_store.is_empty():
        return "the graph holds stock's router, as we did not serve the step before its capture"
    # The layer is called in the graph and again after it, so a change to its input would double.
    if bypass.why_hooked([layer]):
        return "the layer has hooks, with CUDA graphs of moe_router"
    other = bypass.why_other_class(layer, ("MoELayer",))
    return other or bypass.why_not(layer, "forward", _RESUME, deep=False)


def remember(layer: Any, is_served: bool) -> None:
    if _are_on(layer.config):
        (_served.add if is_served else _served.discard)(layer)


def end_before(layer: Any) -> bool:
    """Whether this call should only hand its input to the graph's end."""
    return layer in _served and _is_capturing(layer)


def with_a_whole_pass(original: Callable[..., Any], record: Record) -> Callable[..., Any]:
    def resume(
        self: Any, cuda_graph_output: list[Tensor], padding_mask: Tensor | None, **more: Any
    ) -> Any:
        if len(cuda_graph_output) > 1:  # stock's graphs also give the routing
            return original(self, cuda_graph_output, padding_mask, **more)
        record.note()  # even if we were turned off since the capture
        return self(cuda_graph_output[0], padding_mask=padding_mask)

    return resume
