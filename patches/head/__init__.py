"""The `head` feature: the output layer and its loss in bounded memory, for large logits."""

from ..._engine import Feature, Patch, Setting, deferred_imports
from ..._engine.settings import mebibytes

with deferred_imports(__name__):  # they import torch
    from . import model as _model
    from . import replaced as _replaced
    from . import subclasses as _subclasses

_READS = ("output_layer", "compute_language_model_loss")

HEAD = Feature(
    "head",
    swaps=True,
    # The default is the least that costs the benchmark's models no time: see docs/benchmarks.md.
    settings=(Setting("head_memory_mib", 5120.0, mebibytes, "a number of MiB, such as 2048"),),
    patches=(
        Patch(
            "GPTModel._postprocess",
            ("megatron.core.models.gpt.gpt_model",),
            _model.fusing_the_head,
            reads=_READS,
            mode="watch",
            apart=True,
            optional=True,  # Megatron has deprecated it
        ),
        Patch(
            "GPTModel.forward",
            ("megatron.core.models.gpt.gpt_model",),
            _replaced.answering_for_it,
            mode="watch",
            apart=True,
            optional=True,
        ),
        Patch(
            "HybridModel.forward",
            ("megatron.core.models.hybrid.hybrid_model",),
            _model.fusing_the_head,
            reads=_READS,
            mode="watch",
            apart=True,
            together=("tp",),
            optional=True,
        ),
        Patch(
            "LanguageModule.setup_embeddings_and_output_layer",
            ("megatron.core.models.common.language_module.language_module",),
            _subclasses.finding_their_heads,
            mode="watch",
            apart=True,
            optional=True,
        ),
    ),
)
