"""The `losses` feature: our cross-entropy behind Megatron's plain, native and TE losses."""

from ..._engine import Feature, Patch, deferred_imports

with deferred_imports(__name__):  # they import torch
    from . import cross_entropy as _cross_entropy
    from . import entropy as _entropy

_PACKAGE = ("megatron.core.tensor_parallel",)


# The losses watch every call, since a rank that has stepped aside may be the only one.
LOSSES = Feature(
    "losses",
    swaps=True,
    patches=(
        Patch(
            "vocab_parallel_cross_entropy",
            ("megatron.core.ops.loss.cross_entropy", "megatron.core.tensor_parallel.cross_entropy"),
            _cross_entropy.plain,
            mode="watch",
            needs=("vocab_parallel_logits", "target"),
            knows=("label_smoothing", "tp_group"),
            stock_when=_cross_entropy.why_stock,
        ),
        Patch(
            "fused_vocab_parallel_cross_entropy",
            (
                "megatron.core.ops.loss.fused_cross_entropy",
                "megatron.core.fusions.fused_cross_entropy",
            ),
            _cross_entropy.fused,
            mode="watch",
            needs=("vocab_parallel_logits", "target", "tp_group"),
            stock_when=_cross_entropy.why_stock,
        ),
        Patch(
            "te_parallel_cross_entropy",
            ("megatron.core.extensions.transformer_engine",),
            _cross_entropy.transformer_engines,
            mode="watch",
            needs=("logits", "labels", "tp_group"),
            knows=("is_cg_capturable", "overwrite_input", "return_argmax"),
            stock_when=_cross_entropy.why_te,
            together=("tp",),
            optional=True,  # it is None without Transformer Engine
        ),
        Patch(
            "LanguageModule.compute_language_model_loss",
            ("megatron.core.models.common.language_module.language_module",),
            _cross_entropy.telling_the_loss_its_model,
            needs=("self", "labels", "logits"),
            knows=("return_argmax",),
            stock_when=_cross_entropy.chose_another_loss,
        ),
        Patch("vocab_parallel_entropy", _PACKAGE, _entropy.alone, mode="add"),
        Patch(
            "vocab_parallel_log_probs_and_entropy",
            _PACKAGE,
            _entropy.with_log_probs,
            mode="add",
        ),
    ),
)
