"""The `attention` feature: Megatron's local attention on torch's fused kernels."""

from ..._engine import Feature, Patch, deferred_imports
from .._megatron.homes import EXTENSION

with deferred_imports(__name__):  # they import torch
    from . import dot_product as _dot_product
    from . import packed_batches as _packed_batches
    from . import packed_on_te as _packed_on_te

_HOMES = ("megatron.core.transformer.dot_product_attention",)

ATTENTION = Feature(
    "attention",
    swaps=True,
    patches=(
        Patch(
            "DotProductAttention.__init__",
            _HOMES,
            _dot_product.building,
            mode="watch",
            reads=("context_parallel_size", "hidden_size_per_partition", "pg_collection"),
        ),
        Patch(
            "DotProductAttention.forward",
            _HOMES,
            _dot_product.fused,
            mode="watch",
            reads=("softmax_scale", "scale_mask_softmax", "softmax_offset", "attention_dropout"),
        ),
        Patch(
            "TEDotProductAttention.forward",
            EXTENSION,
            _packed_on_te.where_faster,
            mode="watch",
            optional=True,
            apart=True,
        ),
        Patch("tex", ("megatron.core.utils",), _packed_batches.without_te, mode="add"),
        Patch(
            "tex",
            ("megatron.core.datasets.data_schedule",),
            _packed_batches.without_te,
            mode="add",
            optional=True,
        ),
    ),
)
