"""What the mean's divisor needs to know about the model, and where that is learnt."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from ...planner.reading import read_noop_layers
from .._megatron.global_args import global_args

ROUTER_LOSSES = frozenset(
    ("load_balancing_loss", "seq_load_balancing_loss", "global_load_balancing_loss", "z_loss")
)
BY_HAND = "by hand"


class Architecture(NamedTuple):
    """Plain values, since it is sent to the stages that have no router."""

    num_layers: int | None
    mtp_num_layers: int | None
    mtp_use_repeated_layer: bool | None
    moe_layer_freq: int | Sequence[int] | None
    moe_num_hash_layers: int | None
    hybrid_layer_pattern: str | None
    noop_layers: Sequence[int]


class _Seen:
    # Since the ranks last agreed: the config of the router that ran last, or BY_HAND if other
    # code recorded a router's loss after it.
    last: Any = None
    # It outlives the step, as no Python runs while a CUDA graph replays.
    agreed: Architecture | None = None


SEEN = _Seen()


def described_by(options: Any) -> Architecture:
    """From a TransformerConfig or from Megatron's args, which use the same names."""
    found = {name: getattr(options, name, None) for name in Architecture._fields}
    found["noop_layers"] = sorted(read_noop_layers(found["noop_layers"]))
    if found["hybrid_layer_pattern"] is None and getattr(options, "is_hybrid_model", False):
        found["hybrid_layer_pattern"] = getattr(global_args(), "hybrid_layer_pattern", None)
    return Architecture(**found)  # type: ignore[arg-type]


def take_news() -> Architecture | str | None:
    last, SEEN.last = SEEN.last, None
    return last if last is None or last is BY_HAND else described_by(last)


def of_routers() -> Architecture | None:
    if SEEN.last is None:
        return SEEN.agreed
    return None if SEEN.last is BY_HAND else described_by(SEEN.last)


def current() -> Architecture | None:
    args = global_args()
    return of_routers() or (None if args is None else described_by(args))
