"""The `grad_buckets` feature: Megatron's gradient reduction, without stalls in backward.

Read reduction.py first: it follows one bucket group through a step.
"""

import functools

from ..._engine import Feature, Patch, deferred_imports

with deferred_imports(__name__):  # they import torch
    from . import chunks as _chunks
    from . import fp32_sum as _fp32_sum
    from . import older_callers as _older_callers
    from . import reduction as _reduction
    from . import without_apex as _without_apex

_BUFFER = ("megatron.core.distributed.param_and_grad_buffer",)
_DDP = ("megatron.core.distributed.distributed_data_parallel",)
_LAYERS = ("megatron.core.tensor_parallel.layers",)
_GROUP = "_ParamAndGradBucketGroup"

# They watch every call, since a reduction that began with us must end with us.
_step = functools.partial(Patch, mode="watch")
_sync = functools.partial(_step, needs=("self", "force_all_reduce"))
_apart = functools.partial(_step, apart=True)

GRAD_BUCKETS = Feature(
    "grad_buckets",
    swaps=True,
    patches=(
        _step(f"{_GROUP}.reset", _BUFFER, _reduction.on_reset),
        _step(
            "DistributedDataParallel._make_backward_post_hook",
            _DDP,
            _reduction.on_gradient,
            needs=("self", "param"),
        ),
        _step(
            f"{_GROUP}.register_grad_ready",
            _BUFFER,
            _reduction.on_ready,
            reads=("is_last_microbatch", "per_param_grad_ready_counts", "start_grad_sync"),
        ),
        _sync(
            f"{_GROUP}.start_grad_sync",
            _BUFFER,
            _reduction.on_start,
            reads=("_coalescing_manager", "check_grads", "dist_reduce_scatter_func"),
        ),
        _sync(f"{_GROUP}.finish_grad_sync", _BUFFER, _chunks.on_group_finish, reads=("wait",)),
        _sync(
            "DistributedDataParallel.finish_grad_sync",
            _DDP,
            _chunks.on_finish,
            reads=("bucket_groups", "expert_parallel_bucket_groups"),
        ),
        _step(
            "finalize_model_grads",
            ("megatron.core.distributed.finalize_model_grads",),
            _chunks.on_finalize,
            needs=("model",),
            knows=("num_tokens", "pg_collection", "force_all_reduce"),
        ),
        _apart(
            "_BaseDataParallel.__init__",
            ("megatron.core.distributed.data_parallel_base",),
            _chunks.noticing_fsdp,
            mode="replace",
            optional=True,
        ),
        _apart(
            "_ReduceScatterWithFP32AccumulationWorkHandle.wait",
            ("megatron.core.distributed.reduce_scatter_with_fp32_accumulation",),
            _fp32_sum.in_one_pass,
            needs=("self",),
            reads=("all_to_all_handle", "all_to_all_output_tensor", "output_tensor", "world_size"),
        ),
        _apart("_ParamAndGradBucket.__init__", _BUFFER, _older_callers.filling_in),
        _apart(f"{_GROUP}.__init__", _BUFFER, _older_callers.filling_in),
        _apart("ColumnParallelLinear.__init__", _LAYERS, _without_apex.allowing_fusion),
        _apart("drain_embedding_wgrad_compute", ("megatron.core.utils",), _without_apex.draining),
    ),
)
