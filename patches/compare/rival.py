"""Whether stock can take a step of this job. Trying it out could end the job."""

import dataclasses
from typing import Any

import torch
import torch.distributed as dist

from ..._engine import feature_named

_STAND_IN = "mega_adapt.patches.te_compat."
# Generous bounds on what stock holds: of our own activations, for each logit and for each score.
_TIMES_OURS, _BYTES_A_LOGIT, _COPIES_OF_SCORES = 2, 12, 3


@dataclasses.dataclass
class Seen:
    """In our own steps, on this rank."""

    chunks: list[Any] = dataclasses.field(default_factory=list)
    tokens: int = 0  # of the largest microbatch
    scores: int = 0  # the most bytes that Megatron's local attention would keep for one
    is_packed: bool = False  # in that attention
    activations: int = 0  # bytes


def why_not_stock(seen: Seen) -> str | None:
    """The same on every rank: all of them ask after the same step."""
    seen.tokens = max(_of_all_ranks(seen.tokens))  # only a first stage embeds them
    return next(filter(None, _of_all_ranks(_why_not_here(seen))), None)


def _of_all_ranks(mine: Any) -> list[Any]:
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, mine)
    return values


def _why_not_here(seen: Seen) -> str | None:
    if not seen.chunks:
        return "the job does not use Megatron's schedules"
    config, modules = seen.chunks[0].config, [m for each in seen.chunks for m in each.modules()]
    kinds = {kind for module in modules for kind in type(module).__mro__}
    if any(k.__module__.startswith(_STAND_IN) and k.__name__.startswith("TE") for k in kinds):
        return "its layers need Transformer Engine"
    is_local = seen.scores > 0
    if seen.is_packed or (is_local and config.context_parallel_size > 1):
        return "its attention needs Transformer Engine"
    if is_local and config.multi_latent_attention:
        return "its latent attention needs Transformer Engine"
    if config.cuda_graph_impl != "none":
        return "its CUDA graphs hold our kernels"
    if any(
        "got no gradient" in r for e in feature_named("grad_buckets").records for r in e.reasons
    ):
        return "it leaves a parameter unused"
    return "it might run out of memory" if _needed(seen, config, modules) > _room() else None


def _needed(seen: Seen, config: Any, modules: list[Any]) -> int:
    heads = (module for module in modules if getattr(module, "post_process", False))
    vocabulary = max((getattr(head, "vocab_size", 0) for head in heads), default=0)
    logits = seen.tokens * vocabulary // config.tensor_model_parallel_size
    scores = _COPIES_OF_SCORES * seen.scores * config.pipeline_model_parallel_size
    return int(_TIMES_OURS * seen.activations + _BYTES_A_LOGIT * logits + scores)


def _room() -> float:
    if not torch.cuda.is_available():
        return float("inf")
    return (
        torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved() - torch.cuda.memory_allocated()
    )
