"""The `layers` feature: kernels for what lies between a layer's matrix products.

Megatron's modules stay, and are called as before, so hooks and parallelism work as they did.
"""

from ..._engine import Feature, Patch, deferred_imports
from . import without_te

with deferred_imports(__name__):  # they import torch
    from . import graphs as _graphs
    from . import linear as _linear
    from . import mlp as _mlp
    from . import qkv as _qkv
    from . import residual as _residual
    from . import rotary as _rotary

_ATTENTION = ("megatron.core.transformer.attention",)
_DROPOUT = ("megatron.core.fusions.fused_bias_dropout",)
_LINEAR = ("megatron.core.tensor_parallel.layers",)
_MLP = ("megatron.core.transformer.mlp",)
_RANDOM = ("megatron.core.tensor_parallel.random",)
_ROPE = ("megatron.core.models.common.embeddings.rope_utils",)
_PRODUCT = "LinearWithGradAccumulationAndAsyncCommunication"

# Each of these hands something to the next.
_IN_PAIRS = (
    (f"{_PRODUCT}.forward", _LINEAR, _linear.dropping_its_input),
    (f"{_PRODUCT}.backward", _LINEAR, _linear.recomputing_its_input),
    ("Attention.forward", _ATTENTION, _qkv.handing_angles_ahead),
    ("SelfAttention.get_query_key_value_tensors", _ATTENTION, _qkv.splitting_in_one_pass),
)
_ALONE = (
    ("MLP.forward", _MLP, _mlp.with_our_activation),
    ("bias_dropout_add_fused_train", _DROPOUT, _residual.fused),
    ("bias_dropout_add_unfused", _DROPOUT, _residual.unfused),
    ("_apply_rotary_pos_emb_bshd", _ROPE, _rotary.in_rows),
    ("_apply_rotary_pos_emb_thd", _ROPE, _rotary.packed),
    ("model_parallel_cuda_manual_seed", _RANDOM, _graphs.with_a_graphable_tracker),
)

LAYERS = Feature(
    "layers",
    swaps=True,
    patches=(
        *(Patch(*row, mode="watch", optional=True) for row in _IN_PAIRS),
        *(Patch(*row, mode="watch", optional=True, apart=True) for row in _ALONE),
        *without_te.PATCHES,
    ),
)
