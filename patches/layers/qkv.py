"""Takes queries, keys and values out of their projection, with norms and rotation, in one pass.

Megatron splits first and rotates later. So the angles are handed to the split, and kept from the
rest of the layer's forward, wherever nothing could tell the difference.
"""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor

from ..._engine import Record
from ...kernels.layers import in_torch
from ...kernels.layers.options import HeadNorms, Rotation
from ...ops.layers.rotary import split_qkv as split
from ...ops.layers.rotary import why_no_rotation
from ...ops.layers.support import why_unsupported
from .._megatron import bypass
from . import qk_norm, rotary, verifying
from .serving import ON_TE, is_traced, megatron, serves

_ANGLES = "_mega_adapt_angles"
_SPLIT = "get_query_key_value_tensors"
# Whoever has replaced one of these expects to see the angles, or queries not yet rotated.
_METHODS = (_SPLIT, "_adjust_key_value_for_inference", "forward_pre_attn_and_core_attn")
_UNRELATED = ("attention_mask", "attention_bias", "rotary_pos_emb", "packed_seq_params")
_APART = "not needed: this layer has no rotary positions, or applies them after the split"


def _why_no_split(layer: Any, x: Tensor) -> str | None:
    config = layer.config
    if config.attention_output_gate or config.test_mode:
        return "attention_output_gate or test_mode is set"
    if config.num_query_groups < layer.world_size:
        return "there are fewer query groups than tensor-parallel ranks"
    return why_unsupported(x)


def _nothing_between(layer: Any) -> bool:
    """Whether Megatron would rotate the split's results as they are."""
    config = layer.config
    if config.no_rope_freq and config.no_rope_freq[layer.layer_number - 1]:
        return False
    if config.fused_single_qkv_rope or config.flash_decode or config.multi_latent_attention:
        return False
    if getattr(config, "attention_cp_layout", None) == "contiguous":
        return False
    return qk_norm.are_absent(layer) or qk_norm.can_fuse(layer)


def _why_angles_are_awaited(layer: Any) -> str | None:
    rotation = bypass.why_not(megatron("transformer.attention"), "apply_rotary_pos_emb")
    return rotation or bypass.why_not(layer, *_METHODS, deep=False) or bypass.why_not(layer, _SPLIT)


def _can_rotate_ahead(layer: Any, args: tuple[Any, ...], options: dict[str, Any]) -> bool:
    if type(layer) is not megatron("transformer.attention").SelfAttention or len(args) != 1:
        return False
    if not isinstance(options.get("rotary_pos_emb"), Tensor):
        return False
    # Inference has positions of its own.
    if any(value is not None and name not in _UNRELATED for name, value in options.items()):
        return False
    return _nothing_between(layer) and _why_no_split(layer, args[0]) is None


def handing_angles_ahead(original: Callable[..., Any], record: Record) -> Callable[..., Any]:
    def forward(self: Any, *args: Any, **options: Any) -> Any:
        if is_traced(record):
            return original(self, *args, **options)
        angles = options["rotary_pos_emb"] if _can_rotate_ahead(self, args, options) else None
        packing = options.get("packed_seq_params")
        if angles is not None and packing is not None and record.enabled:
            angles = rotary.angles_of_a_packed_row(self, args[0], angles, packing)
        if not serves(record, _APART if angles is None else _why_angles_are_awaited(self)):
            return original(self, *args, **options)
        vars(self)[_ANGLES], options["rotary_pos_emb"] = angles, None
        try:
            output = original(self, *args, **options)
        finally:
            unused = vars(self).pop(_ANGLES, None)
        if unused is not None:
            raise RuntimeError(
                f"Attention.forward did not call {_SPLIT}, so no rotary positions were applied. "
                "Set MEGA_ADAPT_DISABLE=layers."
            )
        return output

    return forward


def splitting_in_one_pass(original: Callable[..., Any], record: Record) -> Callable[..., Any]:
    def serves_call(layer: Any, x: Tensor, options: dict[str, Any]) -> bool:
        if options.get("output_gate") or not options.get("split_qkv", True):
            return serves(record, "not needed: the caller takes the projection in another form")
        if not isinstance(
            layer.linear_qkv, megatron("tensor_parallel.layers").ColumnParallelLinear
        ):
            return serves(record, ON_TE)
        return serves(record, _why_no_split(layer, x) or bypass.why_not_body(original, layer))

    def get_query_key_value_tensors(
        self: Any, hidden_states: Tensor, key_value_states: Any = None, *args: Any, **options: Any
    ) -> Any:
        project = functools.partial(original, self, hidden_states, key_value_states)
        if is_traced(record):
            return project(*args, **options)
        if (angles := vars(self).pop(_ANGLES, None)) is not None:
            record.note()
        elif args or not serves_call(self, hidden_states, options):
            return project(*args, **options)
        joined, (queries_width, width, _) = project(**options | {"split_qkv": False})
        return _split(self, joined, queries_width // width, width, angles, record)

    return get_query_key_value_tensors


def _split(
    layer: Any, joined: Tensor, queries: int, width: int, angles: Tensor | None, record: Record
) -> tuple[Tensor, ...]:
    config, (length, batch) = layer.config, joined.shape[:2]
    attention = megatron("transformer.attention")
    scale = getattr(layer, "_yarn_concentration_factor", None)
    if scale is None:  # before 0.19
        scale = attention._yarn_get_concentration_factor_from_config(config)
    if angles is None:
        reason = why_unsupported(joined)
    else:
        reason = why_no_rotation(joined, angles, (length, batch, width))
    rotation = Rotation(config.rotary_interleaved, float(scale))
    if reason is not None:
        record.note(f"stock used: {reason}")
        query, key, value = joined.split([queries * width, width, width], 3)
        query = query.reshape(length, batch, -1, width)
    elif (norms := qk_norm.fused(layer, joined)) or qk_norm.are_absent(layer):
        return _by_our_kernel(record, joined, queries, angles, rotation, norms)
    else:
        query, key, value = _by_our_kernel(record, joined, queries, None, rotation, None)
    if layer.q_layernorm is not None:
        query = layer.q_layernorm(query)
    if layer.k_layernorm is not None:
        key = layer.k_layernorm(key)
    if angles is None:
        return query, key, value
    more = {"config": config, "mscale": scale, "cp_group": layer.pg_collection.cp}
    return *(attention.apply_rotary_pos_emb(x, angles, **more) for x in (query, key)), value


def _by_our_kernel(
    record: Record,
    joined: Tensor,
    queries: int,
    angles: Tensor | None,
    rotation: Rotation,
    norms: HeadNorms | None,
) -> tuple[Tensor, ...]:
    def run(function: Callable[..., Any], joined: Tensor, *weights: Any) -> Any:
        own = norms and HeadNorms(weights[0], weights[1], norms.options)
        return function(joined, queries, angles, rotation, own)

    tensors = joined, *(norms[:2] if norms else ())
    ours, twin = (functools.partial(run, each) for each in (split, in_torch.split_qkv))
    verifying.check(record, ours, twin, tensors)
    return ours(*tensors)
