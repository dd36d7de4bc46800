"""The `aux_losses` feature: MoE losses that are logged the same under any pipeline split."""

from ..._engine import Feature, Patch, deferred_imports

with deferred_imports(__name__):  # they import torch
    from . import divisor as _divisor
    from . import graphs as _graphs
    from . import recording as _recording
    from . import reporting as _reporting
    from . import routers as _routers
    from . import tracker as _tracker

_LOGGING = ("megatron.core.transformer.moe.moe_logging",)
_UTILS = ("megatron.core.transformer.moe.moe_utils",)
_STATE = ("megatron.core.parallel_state",)
_COUNTS = ("track_names", "pg_collection", "num_layers", "moe_layer_freq", "mtp_num_layers")
_WRITERS = ("iteration", "writer", "wandb_writer", "total_loss_dict", "per_layer_logging")
_OPTIONS = ("loss_scale", "force_initialize", "percentiles", "num_moe_layers", "num_hash_layers")

# The tracker is a class or a dict, by release, so its patches are optional. The router's is not,
# and refuses a release that has neither. Those that reduce watch every call: all ranks must meet.
AUX_LOSSES = Feature(
    "aux_losses",
    swaps=True,
    patches=(
        Patch(
            "MoEMetricsTracker.record",
            _LOGGING,
            _recording.of_class,
            reads=("_metrics", "values", "reduce_group", "avg_group", "needs_dp_avg"),
            mode="watch",
            optional=True,
        ),
        Patch(
            "MoEMetricsTracker._sync_metrics",
            _LOGGING,
            _reporting.reducing_class,
            mode="watch",
            needs=("self", "metric_names", "pg_collection"),
            optional=True,
        ),
        Patch(
            "MoEMetricsTracker.report",
            _LOGGING,
            _reporting.of_class,
            mode="watch",
            needs=("self", *_COUNTS),
            knows=_WRITERS + _OPTIONS,
            reads=("_sync_metrics",),
            optional=True,
        ),
        Patch("save_to_aux_losses_tracker", _UTILS, _recording.of_function, "watch", optional=True),
        Patch(
            "reduce_aux_losses_tracker_across_ranks",
            _UTILS,
            _reporting.reducing_dict,
            mode="watch",
            needs=("track_names", "pg_collection"),
            optional=True,
        ),
        Patch(
            "track_moe_metrics",
            _UTILS,
            _reporting.of_dict,
            mode="watch",
            needs=_COUNTS,
            knows=_WRITERS + _OPTIONS,
            optional=True,
        ),
        Patch("TopKRouter.routing", ("megatron.core.transformer.moe.router",), _routers.watched),
        Patch(
            "_CudaGraphRunner.create_fwd_graph",
            ("megatron.core.transformer.cuda_graphs",),
            _graphs.without_warm_up,
            optional=True,
            apart=True,
        ),
        Patch("get_mean", _UTILS, _divisor.mean_function, mode="add"),
        Patch("_MOE_LAYER_WISE_LOGGING_TRACKER", _STATE, _tracker.mapping, mode="add"),
        Patch("get_moe_layer_wise_logging_tracker", _STATE, _tracker.getter, mode="add"),
    ),
)
