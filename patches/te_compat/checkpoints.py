"""Loads a checkpoint of the local spec into a model of Transformer Engine's, and the reverse.

Megatron means both to save under the same keys. They differ in the norm before an MoE layer, in
latent attention's norms, and in the norms' `_extra_state`. What is saved stays as it is: we only
ask a checkpoint for the keys that it has.
"""

import copy
import inspect
from collections.abc import Callable, Collection
from typing import Any

import torch

from ..._engine import Record

_SAME_WEIGHTS = (
    ("pre_mlp_layernorm.", "mlp.linear_fc1.layer_norm_"),
    ("self_attention.q_layernorm.", "self_attention.linear_q_up_proj.layer_norm_"),
    ("self_attention.kv_layernorm.", "self_attention.linear_kv_up_proj.layer_norm_"),
)
_FLAT_OPTIMIZER_STATE = ".gbuf_idx_"
_ORDER_DIFFERS = (
    "This checkpoint seems to come from the other layer spec. The distributed optimizer saved its "
    "state in that spec's order of parameters, which is not this one's. Keep --transformer-impl as "
    "it was, or pass --no-load-optim."
)


def from_either_spec(original: Callable[..., Any], record: Record) -> Callable[..., Any]:
    namespace = inspect.unwrap(original).__globals__

    def load(
        sharded_state_dict: Any,
        checkpoint_dir: Any,
        sharded_strategy: Any = None,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        if record.enabled:
            try:
                listed = namespace["load_sharded_metadata"](checkpoint_dir, sharded_strategy)
            except Exception as error:  # such as another library's strategy, which may still load
                record.note(f"stock used: cannot list the checkpoint's keys: {error}", warn=False)
            else:
                sharded_state_dict = _asking_for(listed.values(), sharded_state_dict, record)
        return original(sharded_state_dict, checkpoint_dir, sharded_strategy, *args, **kwargs)

    return load


def _asking_for(listed: Collection[Any], state: Any, record: Record) -> Any:
    from megatron.core.dist_checkpointing import dict_utils, mapping

    shards = [it for it in dict_utils.nested_values(state) if isinstance(it, mapping.ShardedBase)]
    saved, asked = {shard.key for shard in listed}, {shard.key for shard in shards}
    differs = any(_as_saved(shard, saved) is not shard for shard in shards)
    # A remainder may be asked for as floats, so the checkpoint's own types count too.
    read = [*shards, *(shard for shard in listed if shard.key in asked)]
    if any(map(_is_flat_remainder, read)) and (differs or _leaves_a_norms_state(asked, saved)):
        raise RuntimeError(_ORDER_DIFFERS)
    if not (differs and record.takes()):
        return state
    return dict_utils.dict_list_map_outplace(lambda entry: _as_saved(entry, saved), state)


def _is_flat_remainder(shard: Any) -> bool:
    """The optimizer tells another order by its parameters' values, unless it has only low bits."""
    return _FLAT_OPTIMIZER_STATE in shard.key and getattr(shard, "dtype", None) == torch.int16


def _leaves_a_norms_state(asked: set[str], saved: Collection[str]) -> bool:
    states = {key.replace("norm.weight", "norm._extra_state") for key in asked} - asked
    return any(key.endswith("._extra_state") for key in asked) and not states.isdisjoint(saved)


def _as_saved(entry: Any, saved: Collection[str]) -> Any:
    from megatron.core.dist_checkpointing import mapping

    if not isinstance(entry, mapping.ShardedBase) or entry.key in saved:
        return entry
    if entry.key.endswith("._extra_state") and not getattr(entry.data, "nbytes", entry.data):
        return mapping.LocalNonpersistentObject(entry.data)
    for local, fused in _SAME_WEIGHTS:
        for key in entry.key.replace(local, fused), entry.key.replace(fused, local):
            if key in saved:
                entry = copy.copy(entry)
                entry.key = key
                return entry
    return entry


def on_any_python(original: Callable[..., Any], record: Record) -> Callable[..., Any]:
    """Megatron allows `pathlib`'s classes in a checkpoint, which Python 3.13 files elsewhere."""

    def find_class(self: Any, module: str, name: str) -> Any:
        moved = module == "pathlib._local" and record.takes()
        return original(self, "pathlib" if moved else module, name)

    return find_class
