"""Skipping a part skips its collectives, so a rank does so only if its whole group can.

Each rank says what it has kept at the end of a checkpoint's first pass. All arrive, as that pass
has made collectives in the same groups. The answer is not needed until the second pass.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ...ops._collectives import shard_of
from .._megatron.tape import Part, Tape


class Vote:
    def __init__(self, tapes: Sequence[Tape], device: torch.device) -> None:
        by_group: dict[str, tuple[Any, list[tuple[Tape, Part]]]] = {}
        for tape in tapes:
            for part in Part:
                name = _group_name(tape.layer, part)
                group = getattr(tape.layer.pg_collection, name) if name else None
                if shard_of(group)[1] > 1:
                    by_group.setdefault(name, (group, []))[1].append((tape, part))
        self._answers = [(asked, _everywhere(asked, g, device)) for g, asked in by_group.values()]
        is_pending = self._answers and device.type == "cuda"
        self._arrival = torch.cuda.current_stream().record_event() if is_pending else None

    def count(self) -> None:
        if self._arrival is not None:
            self._arrival.synchronize()
        for asked, answer in self._answers:
            for (tape, part), is_everywhere in zip(asked, answer.tolist(), strict=True):
                if is_everywhere:
                    tape.promised = *tape.promised, part
                else:
                    tape.forgo(part)


def has_changing_groups(config: Any) -> bool:
    """Then each microbatch has context-parallel ranks of its own."""
    names = "dynamic_context_parallel", "hybrid_context_parallel"
    return any(getattr(config, name, False) for name in names)


def _group_name(layer: Any, part: Part) -> str:
    if part is Part.ATTENTION:
        return "" if has_changing_groups(layer.config) else "cp"
    return "tp_ep" if layer.is_moe_layer and part in (Part.OUTPUT, Part.PREACT) else "tp"


def _everywhere(asked: Sequence[tuple[Tape, Part]], group: Any, device: torch.device) -> Tensor:
    held = [tape.holds(part) for tape, part in asked]
    on_gpu = device.type == "cuda"
    mine = torch.tensor(held, dtype=torch.int32, device="cpu", pin_memory=on_gpu)
    everywhere = mine.to(device, non_blocking=True)
    dist.all_reduce(everywhere, dist.ReduceOp.MIN, group)
    return everywhere.to("cpu", non_blocking=True)
