"""The `grad_buckets` feature: Megatron's gradient reduction, without stalls in backward."""

from ..._engine import Feature, Patch, deferred_imports

with deferred_imports(__name__):  # they import torch
    from . import finish as _finish
    from . import fp32_sum as _fp32_sum
    from . import older_callers as _older_callers
    from . import order as _order
    from . import other_wrappers as _other_wrappers
    from . import start as _start
    from . import without_apex as _without_apex

_BUFFER = ("megatron.core.distributed.param_and_grad_buffer",)
_DDP = ("megatron.core.distributed.distributed_data_parallel",)
_SYNC = ("self", "force_all_reduce")


GRAD_BUCKETS = Feature(
    "grad_buckets",
    swaps=True,
    patches=(
        Patch(
            "_ParamAndGradBucketGroup.start_grad_sync",
            _BUFFER,
            _start.with_one_pass,
            needs=_SYNC,
            reads=(
                "average_in_collective",
                "buckets",
                "check_for_nan_in_grad",
                "check_grads",
                "ddp_config",
                "dist_reduce_scatter_func",
                "gradient_scaling_factor",
            ),
            mode="watch",
        ),
        Patch(
            "_ParamAndGradBucketGroup.finish_grad_sync",
            _BUFFER,
            _finish.of_group,
            needs=_SYNC,
            reads=("start_grad_sync",),
            mode="watch",
        ),
        Patch(
            "_ParamAndGradBucketGroup.register_grad_ready",
            _BUFFER,
            _order.starting_in_turn,
            reads=("force_all_reduce", "per_param_grad_ready_counts", "start_grad_sync"),
            mode="watch",
        ),
        Patch(
            "_ParamAndGradBucketGroup.__init__",
            _BUFFER,
            _older_callers.group_of_four_arguments,
            apart=True,
            mode="watch",
        ),
        Patch(
            "_ParamAndGradBucket.__init__",
            _BUFFER,
            _older_callers.bucket_of_seven_arguments,
            apart=True,
            mode="watch",
        ),
        Patch(
            "DistributedDataParallel.finish_grad_sync",
            _DDP,
            _finish.of_model_chunk,
            needs=_SYNC,
            reads=("bucket_groups", "expert_parallel_bucket_groups"),
            mode="watch",
        ),
        Patch(
            "DistributedDataParallel._make_backward_post_hook",
            _DDP,
            _order.catching_late_gradients,
            needs=("self", "param"),
            mode="watch",
        ),
        Patch(
            "_BaseDataParallel.__init__",
            ("megatron.core.distributed.data_parallel_base",),
            _other_wrappers.noticing,
            apart=True,
            optional=True,
        ),
        Patch(
            "finalize_model_grads",
            ("megatron.core.distributed.finalize_model_grads",),
            _finish.of_all_chunks,
            needs=("model",),
            knows=("num_tokens", "pg_collection", "force_all_reduce"),
        ),
        Patch(
            "_ReduceScatterWithFP32AccumulationWorkHandle.wait",
            ("megatron.core.distributed.reduce_scatter_with_fp32_accumulation",),
            _fp32_sum.in_one_pass,
            apart=True,
            needs=("self",),
            reads=("all_to_all_handle", "all_to_all_output_tensor", "output_tensor", "world_size"),
            mode="watch",
        ),
        Patch(
            "ColumnParallelLinear.__init__",
            ("megatron.core.tensor_parallel.layers",),
            _without_apex.allowing_fusion,
            apart=True,
            mode="watch",
        ),
        Patch(
            "drain_embedding_wgrad_compute",
            ("megatron.core.utils",),
            _without_apex.draining,
            apart=True,
            mode="watch",
        ),
    ),
)
