"""The `head` feature: the output layer and its loss in bounded memory, for large logits."""

from ..._engine.patch import Feature, Patch, lazy_wrappers

_wrapper = lazy_wrappers(__name__)
_READS = ("output_layer", "compute_language_model_loss")

HEAD = Feature(
    "head",
    swaps=True,
    patches=(
        Patch(
            "GPTModel._postprocess",
            ("megatron.core.models.gpt.gpt_model",),
            _wrapper("model", "fusing_the_head"),
            reads=_READS,
            watches=True,
            optional=True,  # Megatron has deprecated it
        ),
        Patch(
            "HybridModel.forward",
            ("megatron.core.models.hybrid.hybrid_model",),
            _wrapper("model", "fusing_the_head"),
            reads=_READS,
            watches=True,
            optional=True,
        ),
    ),
)
