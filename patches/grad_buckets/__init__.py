"""The `grad_buckets` feature: Megatron's gradient reduction, without stalls in backward."""

from ..._engine.patch import Feature, Patch, lazy_wrappers

_BUFFER = ("megatron.core.distributed.param_and_grad_buffer",)
_DDP = ("megatron.core.distributed.distributed_data_parallel",)
_SYNC = ("self", "force_all_reduce")


_wrapper = lazy_wrappers(__name__)

GRAD_BUCKETS = Feature(
    "grad_buckets",
    swaps=True,
    whole=True,
    patches=(
        Patch(
            "_ParamAndGradBucketGroup.start_grad_sync",
            _BUFFER,
            _wrapper("start", "with_one_pass"),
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
            watches=True,
        ),
        Patch(
            "_ParamAndGradBucketGroup.finish_grad_sync",
            _BUFFER,
            _wrapper("finish", "of_group"),
            needs=_SYNC,
            reads=("start_grad_sync",),
            watches=True,
        ),
        Patch(
            "_ParamAndGradBucketGroup.register_grad_ready",
            _BUFFER,
            _wrapper("order", "starting_in_turn"),
            needs=(*_SYNC, "param"),
            reads=("per_param_grad_ready_counts", "start_grad_sync"),
            direct=True,
        ),
        Patch(
            "_ParamAndGradBucketGroup.__init__",
            _BUFFER,
            _wrapper("older_callers", "group_of_four_arguments"),
            apart=True,
            watches=True,
        ),
        Patch(
            "_ParamAndGradBucket.__init__",
            _BUFFER,
            _wrapper("older_callers", "bucket_of_seven_arguments"),
            apart=True,
            watches=True,
        ),
        Patch(
            "DistributedDataParallel.finish_grad_sync",
            _DDP,
            _wrapper("finish", "of_model_chunk"),
            needs=_SYNC,
            reads=("bucket_groups", "expert_parallel_bucket_groups"),
            watches=True,
        ),
        Patch(
            "DistributedDataParallel._make_backward_post_hook",
            _DDP,
            _wrapper("order", "catching_late_gradients"),
            needs=("self", "param"),
            watches=True,
        ),
        Patch(
            "_BaseDataParallel.__init__",
            ("megatron.core.distributed.data_parallel_base",),
            _wrapper("other_wrappers", "noticing"),
            apart=True,
            optional=True,
        ),
        Patch(
            "finalize_model_grads",
            ("megatron.core.distributed.finalize_model_grads",),
            _wrapper("finish", "of_all_chunks"),
            needs=("model",),
            knows=("num_tokens", "pg_collection", "force_all_reduce"),
        ),
        Patch(
            "_ReduceScatterWithFP32AccumulationWorkHandle.wait",
            ("megatron.core.distributed.reduce_scatter_with_fp32_accumulation",),
            _wrapper("fp32_sum", "in_one_pass"),
            apart=True,
            needs=("self",),
            reads=("all_to_all_handle", "all_to_all_output_tensor", "output_tensor", "world_size"),
            watches=True,
        ),
        Patch(
            "ColumnParallelLinear.__init__",
            ("megatron.core.tensor_parallel.layers",),
            _wrapper("without_apex", "allowing_fusion"),
            apart=True,
            watches=True,
        ),
        Patch(
            "drain_embedding_wgrad_compute",
            ("megatron.core.utils",),
            _wrapper("without_apex", "draining"),
            apart=True,
            watches=True,
        ),
    ),
)
