"""How many layers a mean is taken over."""

from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from ..._engine import Record
from ...planner.reading import read_noop_layers
from .._megatron.global_args import global_args
from . import architecture
from .architecture import Architecture


def mean_function(moe_utils: ModuleType, record: Record) -> Callable[..., Tensor]:
    def get_mean(values: Tensor, noop_layers: Any = None) -> Tensor:
        """The sum of a value per layer, divided by the number of layers that are not no-ops.

        `noop_layers` count from 0. They default to those in Megatron's global args, else to those
        of the model whose routers ran last.
        """
        if not isinstance(values, Tensor) or values.dim() != 1:
            raise TypeError(
                'get_mean takes a tensor with a value per layer, such as tracker[name]["values"].'
            )
        layers = len(values)
        if noop_layers is None:
            noop_layers = _default_noop_layers(layers)
        real = layers - len(read_noop_layers(noop_layers, layers))
        if not real:
            raise ValueError(f"get_mean needs a layer that is not a no-op, among {layers} values.")
        # In fp32, a GPU's division by a constant leaves 41 / 41 short of 1.
        mean = values.sum(dtype=torch.float64) / real
        return mean.to(torch.promote_types(values.dtype, torch.float32))

    return get_mean


def _default_noop_layers(layers: int) -> Any:
    if (given := getattr(global_args(), "noop_layers", None)) is not None:
        return given
    known = architecture.of_routers()
    if known and layers == (known.num_layers or 0) + (known.mtp_num_layers or 0):
        return known.noop_layers
    return None


def corrections(call: Mapping[str, Any], known: Architecture | None) -> dict[str, Any]:
    """The arguments to change in a report, so that it counts each real MoE layer once."""
    if known is None or not (known.noop_layers or known.mtp_num_layers):
        return {}
    if call.get("num_moe_layers") is not None:
        return _of_given_count(call, known)
    layers, mtp = call["num_layers"], call["mtp_num_layers"] or 0
    if known.hybrid_layer_pattern:
        decoder, *depths = known.hybrid_layer_pattern.split("/")
        if not depths:
            return {}
        depths = depths[:1] if known.mtp_use_repeated_layer else depths
        count = sum(part.count("E") for part in (decoder, *depths))
    else:
        pattern = _pattern(call["moe_layer_freq"], layers)
        # A caller with some other number of layers has done its own counting.
        surplus = len(pattern) - (known.num_layers or len(pattern))
        if not pattern or surplus not in (0, known.mtp_num_layers):
            return {}
        count = sum(pattern) - _idle(pattern, known)
        count += min(mtp, _mtp_routers(pattern, known)) if known.mtp_num_layers else mtp
    # Every release counts the ones in a list. The length of a new entry stays what it was.
    return {
        "moe_layer_freq": [1] * max(count, 1),
        "mtp_num_layers": None,
        "num_layers": layers and layers + mtp,
        **_of_hash_layers(call, known),
    }


def _of_given_count(call: Mapping[str, Any], known: Architecture) -> dict[str, Any]:
    """Megatron's training loop counts no-op layers too. Any other count is the caller's affair."""
    layers = known.num_layers or call["num_layers"]
    pattern = _pattern(call["moe_layer_freq"] or known.moe_layer_freq, layers)
    given = call["num_moe_layers"]
    if not pattern or given != sum(pattern) + _mtp_routers(pattern, known):
        return {}
    count = max(given - _idle(pattern, known), 1)
    return {"num_moe_layers": count, **_of_hash_layers(call, known)}


def _of_hash_layers(call: Mapping[str, Any], known: Architecture) -> dict[str, Any]:
    hashed = _pattern(known.moe_layer_freq, known.num_layers)[: known.moe_num_hash_layers or 0]
    if not sum(hashed) or call.get("num_hash_layers") != sum(hashed):
        return {}
    return {"num_hash_layers": sum(hashed) - _idle(hashed, known)}


def _pattern(frequency: Any, layers: int | None) -> list[int]:
    """1 for each MoE layer. Empty for arguments that Megatron will refuse."""
    if isinstance(frequency, list):
        return frequency
    if layers is None or not isinstance(frequency, int | None):
        return []
    return [int(frequency is None or index % frequency == 0) for index in range(layers)]


def _idle(pattern: list[int], known: Architecture) -> int:
    return sum(pattern[index] for index in known.noop_layers if index < len(pattern))


def _mtp_routers(pattern: list[int], known: Architecture) -> int:
    """An MTP layer is of the same kind as the last decoder layer."""
    if not (known.mtp_num_layers and pattern[-1]):
        return 0
    return 1 if known.mtp_use_repeated_layer else known.mtp_num_layers
