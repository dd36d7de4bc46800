"""Whether stock can take a step of this job. Trying it out could end the job."""

import dataclasses
import itertools
from typing import Any

import torch
import torch.distributed as dist

from ..._engine.process import PROCESS
from ..._engine.store import meet
from ..._engine.together import PATIENCE_SECONDS

_STAND_IN = "mega_adapt.patches.te_compat."
# Generous bounds on what stock holds: of our own activations, for each logit and for each score.
_TIMES_OURS, _BYTES_A_LOGIT, _COPIES_OF_SCORES = 2, 12, 3


@dataclasses.dataclass
class Seen:
    """In our own steps, on this rank."""

    chunks: list[Any] = dataclasses.field(default_factory=list)
    tokens: int = 0  # of the largest microbatch
    scores: int = 0  # the most bytes that Megatron's local attention would keep for one
    activations: int = 0  # bytes
    number: int = dataclasses.field(default_factory=itertools.count().__next__)


def why_not_stock(seen: Seen) -> str | None:
    """The same on every rank."""
    reason = _why_not_here(seen)
    mine = reason, seen.tokens, 0 if reason else _most_tokens(seen)
    everyones = meet(f"compare/{seen.number}", mine, range(dist.get_world_size()), PATIENCE_SECONDS)
    if everyones is None:
        return "its ranks do not take their steps together"
    reasons, tokens, limits = zip(*everyones, strict=True)  # only a first stage counts tokens
    too_large = "it might run out of memory" if max(tokens) > min(limits) else None
    return next(filter(None, reasons), too_large)


def _why_not_here(seen: Seen) -> str | None:
    if not seen.chunks:
        return "the job does not use Megatron's schedules"
    config, modules = seen.chunks[0].config, [m for each in seen.chunks for m in each.modules()]
    kinds = {kind for module in modules for kind in type(module).__mro__}
    if any(k.__module__.startswith(_STAND_IN) and k.__name__.startswith("TE") for k in kinds):
        return "its layers need Transformer Engine"
    if reason := next(filter(None, (each.beyond_stock for each in PROCESS.records)), None):
        return reason
    if seen.scores and config.multi_latent_attention:
        return "its latent attention needs Transformer Engine"
    return None if config.cuda_graph_impl == "none" else "its CUDA graphs hold our kernels"


def _most_tokens(seen: Seen) -> float:
    """Of a microbatch whose logits stock has room for. It is negative if the rest does not fit."""
    config, modules = seen.chunks[0].config, (m for each in seen.chunks for m in each.modules())
    heads = (module for module in modules if getattr(module, "post_process", False))
    vocabulary = max((getattr(head, "vocab_size", 0) for head in heads), default=0)
    scores = _COPIES_OF_SCORES * seen.scores * config.pipeline_model_parallel_size
    left = _room() - _TIMES_OURS * seen.activations - scores
    return float(left / max(_BYTES_A_LOGIT * vocabulary / config.tensor_model_parallel_size, 1))


def _room() -> float:
    if not torch.cuda.is_available():
        return float("inf")
    return (
        torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved() - torch.cuda.memory_allocated()
    )
