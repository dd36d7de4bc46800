"""Learns from the routers which model is training, as the tracker's calls carry no config."""

import inspect
import sys
from collections.abc import Callable
from typing import Any

import torch

from ..._engine import Record
from . import tracker
from .architecture import SEEN

_OF_CLASS = "record", "_sync_metrics", "report"
_OF_DICT = (
    "_MOE_LAYER_WISE_LOGGING_TRACKER",
    "get_moe_layer_wise_logging_tracker",
    "save_to_aux_losses_tracker",
    "reduce_aux_losses_tracker_across_ranks",
    "track_moe_metrics",
)


def watched(original: Callable[..., Any], record: Record) -> Callable[..., Any]:
    _require_known_tracker()
    router = sys.modules[original.__module__].TopKRouter
    # Older routers name no group for the z-loss, so each rank logs that of its own tokens.
    z_loss_is_local = "tp_dp_cp_group" not in inspect.unwrap(router.apply_z_loss).__code__.co_names

    def routing(self: Any, *args: Any, **kwargs: Any) -> Any:
        result = original(self, *args, **kwargs)
        if self.training and torch.is_grad_enabled():
            SEEN.last = self.config
            if z_loss_is_local and self.config.moe_z_loss_coeff is not None:
                _average_z_loss_over(self.tp_dp_cp_group)
        return result

    return routing


def _average_z_loss_over(group: Any) -> None:
    if entry := tracker.current().get("z_loss"):
        entry["avg_group"] = group


def _require_known_tracker() -> None:
    names: tuple[str, ...]
    if tracker.is_dict():
        owner: Any = sys.modules[tracker.UTILS]
        names = _OF_DICT
    else:
        owner = getattr(sys.modules.get(tracker.LOGGING), "MoEMetricsTracker", None)
        names = _OF_CLASS
    if lacking := [name for name in names if not hasattr(owner, name)]:
        raise LookupError(f"the aux-loss tracker no longer has {', '.join(lacking)}")
