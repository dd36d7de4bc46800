"""Where the targets that several features patch have lived."""

CHECKPOINTS = (
    "megatron.core.activation_policy.recompute.checkpointing",
    "megatron.core.tensor_parallel.random",
)
EXTENSION = ("megatron.core.extensions.transformer_engine",)
