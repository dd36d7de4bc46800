"""The `layers` feature: attention and the MLP as blocks of our own, with kernels between GEMMs.

A block is entered from the layer. Where Megatron's code must run there, as for a hook, the next row
enters it further in.
"""

from ..._engine import Patch, deferred_imports

with deferred_imports(__name__):  # they import torch
    from . import attention_block as _attention
    from . import for_swift as _swift
    from . import layer as _layer
    from . import mlp_block as _mlp
    from . import qkv as _qkv
    from . import residual as _residual
    from . import rope as _rope

_LAYER = ("megatron.core.transformer.transformer_layer",)
_ATTENTION = ("megatron.core.transformer.attention",)
_MLP = ("megatron.core.transformer.mlp",)
_DROPOUT = ("megatron.core.fusions.fused_bias_dropout",)
_ROPE = ("megatron.core.models.common.embeddings.rope_utils",)

_TARGETS = (
    ("TransformerLayer._forward_attention", _LAYER, _layer.attention_half),
    ("Attention.forward", _ATTENTION, _attention.without_its_layer),
    ("SelfAttention.get_query_key_value_tensors", _ATTENTION, _qkv.without_its_block),
    ("_apply_rotary_pos_emb_bshd", _ROPE, _rope.in_rows),
    ("_apply_rotary_pos_emb_thd", _ROPE, _rope.packed),
    ("TransformerLayer._forward_mlp", _LAYER, _layer.mlp_half),
    ("MLP.forward", _MLP, _mlp.without_its_layer),
    ("bias_dropout_add_fused_train", _DROPOUT, _residual.plain_addition),
)

PATCHES = (
    *(Patch(*row, "watch", eager=True, optional=True, apart=True) for row in _TARGETS),
    Patch(
        "TransformerLayer._patch_apply_rotary_pos_emb",
        ("mcore_bridge.model.modules.transformer_layer",),
        _swift.unless_it_is_the_same,
        mode="watch",
        apart=True,
        fingerprints=("c71a92e2",),
    ),
    Patch(
        "_patch_mrope",
        ("mcore_bridge.patcher",),
        _swift.noting_its_wrappers,
        mode="watch",
        apart=True,
        fingerprints=("b4191341",),
    ),
)
