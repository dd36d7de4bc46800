"""The `compare` setting: times some of the job's own steps with us, and as many with stock."""

from ..._engine import Feature, Patch, Setting, deferred_imports
from ..._engine.settings import count

with deferred_imports(__name__):  # it imports torch
    from . import turns as _turns

_SCHEDULES = ("megatron.core.pipeline_parallel.schedules",)
_EMBEDDING = ("megatron.core.models.common.embeddings.language_model_embedding",)
_MODEL = ("megatron.core.models.common.language_module.language_module",)
_ATTENTION = ("megatron.core.transformer.dot_product_attention",)

_TARGETS = (
    ("forward_backward_no_pipelining", _SCHEDULES, _turns.schedule),
    ("forward_backward_pipelining_with_interleaving", _SCHEDULES, _turns.schedule),
    ("forward_backward_pipelining_without_interleaving", _SCHEDULES, _turns.schedule),
    ("ChainedOptimizer.step", ("megatron.core.optimizer.optimizer",), _turns.ending_a_step),
    ("forward_step", _SCHEDULES, _turns.beginning_a_microbatch),
    ("LanguageModelEmbedding.forward", _EMBEDDING, _turns.counting_tokens),
    ("LanguageModule.compute_language_model_loss", _MODEL, _turns.ignoring_negative_labels),
    ("DotProductAttention.forward", _ATTENTION, _turns.counting_scores),
)

COMPARE = Feature(
    "compare",
    tuple(Patch(*row) for row in _TARGETS),
    settings=(Setting("compare", 0, count, "a number of steps, such as 5"),),
    opt_in=True,
    is_listed_when_off=False,
)
