"""The `aux_losses` feature: MoE losses that are logged the same under any pipeline split."""

from ..._engine.patch import Feature, Patch, lazy_wrappers

_LOGGING = ("megatron.core.transformer.moe.moe_logging",)
_UTILS = ("megatron.core.transformer.moe.moe_utils",)
_STATE = ("megatron.core.parallel_state",)
_COUNTS = ("track_names", "pg_collection", "num_layers", "moe_layer_freq", "mtp_num_layers")
_PASSED_ON = (
    "loss_scale",
    "iteration",
    "writer",
    "wandb_writer",
    "total_loss_dict",
    "per_layer_logging",
    "force_initialize",
    "percentiles",
    "num_moe_layers",
    "num_hash_layers",
)

_wrapper = lazy_wrappers(__name__)

# The tracker is a class or a dict, by release, so its patches are optional. The router's is not,
# and refuses a release that has neither.
AUX_LOSSES = Feature(
    "aux_losses",
    swaps=True,
    patches=(
        Patch(
            "MoEMetricsTracker.record",
            _LOGGING,
            _wrapper("recording", "of_class"),
            reads=("_metrics", "values", "reduce_group", "avg_group", "needs_dp_avg"),
            direct=True,
            optional=True,
        ),
        Patch(
            "MoEMetricsTracker._sync_metrics",
            _LOGGING,
            _wrapper("reporting", "reducing_class"),
            needs=("self", "metric_names", "pg_collection"),
            optional=True,
        ),
        Patch(
            "MoEMetricsTracker.report",
            _LOGGING,
            _wrapper("reporting", "of_class"),
            needs=("self", *_COUNTS),
            knows=_PASSED_ON,
            reads=("_sync_metrics",),
            optional=True,
        ),
        Patch(
            "save_to_aux_losses_tracker",
            _UTILS,
            _wrapper("recording", "of_function"),
            direct=True,
            optional=True,
        ),
        Patch(
            "reduce_aux_losses_tracker_across_ranks",
            _UTILS,
            _wrapper("reporting", "reducing_dict"),
            needs=("track_names", "pg_collection"),
            optional=True,
        ),
        Patch(
            "track_moe_metrics",
            _UTILS,
            _wrapper("reporting", "of_dict"),
            needs=_COUNTS,
            knows=_PASSED_ON,
            optional=True,
        ),
        Patch(
            "TopKRouter.routing",
            ("megatron.core.transformer.moe.router",),
            _wrapper("routers", "watched"),
        ),
        Patch("get_mean", _UTILS, _wrapper("divisor", "mean_function"), adds=True),
        Patch("_MOE_LAYER_WISE_LOGGING_TRACKER", _STATE, _wrapper("tracker", "mapping"), adds=True),
        Patch(
            "get_moe_layer_wise_logging_tracker", _STATE, _wrapper("tracker", "getter"), adds=True
        ),
    ),
)
