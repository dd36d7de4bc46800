"""The `moe` feature: a mixture-of-experts layer whose routing stays on the GPU.

It issues the very collectives that stock does, so any one rank may leave a call to stock.
"""

from ..._engine import Feature, Patch, deferred_imports

with deferred_imports(__name__):  # they import torch
    from . import bucket_order as _bucket_order
    from . import experts_alone as _experts_alone
    from . import layer as _layer
    from . import partial_graphs as _partial_graphs
    from . import router_gating as _router_gating

MOE = Feature(
    "moe",
    swaps=True,
    patches=(
        Patch(
            "MoELayer.forward",
            ("megatron.core.transformer.moe.moe_layer",),
            _layer.in_one_pass,
            mode="watch",
            needs=("self", "hidden_states", "intermediate_tensors", "padding_mask"),
            knows=("input_ids", "packed_seq_params", "replay_topk_idx"),
            reads=("attn_tp_group", "moe_layer_recompute"),
        ),
        *(
            Patch(
                f"{name}.forward",
                ("megatron.core.transformer.moe.experts",),
                _experts_alone.on_sorted_rows,
                mode="watch",
                eager=True,
                apart=True,
                optional=True,
            )
            for name in ("TEGroupedMLP", "SequentialMLP")
        ),
        Patch(
            "TEPartialCaptureMoEMixin._te_cuda_graph_resume",
            ("megatron.core.transformer.moe.moe_layer_mixins",),
            _partial_graphs.with_a_whole_pass,
            mode="watch",
            needs=("self", "cuda_graph_output", "padding_mask"),
            knows=("packed_seq_params",),
            optional=True,  # from 0.21
        ),
        Patch(
            "DistributedDataParallel.__init__",
            ("megatron.core.distributed.distributed_data_parallel",),
            _bucket_order.marking_overlap,
            mode="watch",
            apart=True,
        ),
        Patch(
            "router_gating_linear",
            ("megatron.core.transformer.moe.moe_utils",),
            _router_gating.without_casts,
            mode="watch",
            needs=("inp", "weight", "bias", "router_dtype"),
            eager=True,
            apart=True,
        ),
    ),
)
