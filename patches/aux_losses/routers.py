"""Learns from the routers which model is training, as the tracker's calls carry no config."""

import inspect
import sys
from collections.abc import Callable
from typing import Any

import torch

from ..._engine import Record
from .._megatron.routing import listeners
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
# Older routers name no group for the z-loss, so each rank logs that of its own tokens.
_z_loss_is_local = False


def watched(original: Callable[..., Any], record: Record) -> Callable[..., Any]:
    global _z_loss_is_local
    _require_known_tracker()
    method = inspect.unwrap(sys.modules[original.__module__].TopKRouter.apply_z_loss)
    _z_loss_is_local = "tp_dp_cp_group" not in method.__code__.co_names

    def note_routing(router: Any) -> None:
        if record.takes():
            _learn_from(router)

    listeners[:] = [note_routing]

    def routing(self: Any, *args: Any, **kwargs: Any) -> Any:
        result = original(self, *args, **kwargs)
        _learn_from(self)
        return result

    return routing


def _learn_from(router: Any) -> None:
    if router.training and torch.is_grad_enabled():
        SEEN.last = router.config
        if router.config.moe_z_loss_coeff is not None and _z_loss_is_local:
            _average_z_loss_over(router.tp_dp_cp_group)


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
