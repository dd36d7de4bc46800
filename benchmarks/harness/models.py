"""The models whose training step is timed. A slice is what one rank of a larger job holds."""

from typing import NamedTuple


class Model(NamedTuple):
    layers: int
    hidden: int
    ffn: int  # of one expert, in an MoE
    heads: int
    kv_heads: int
    head_size: int
    vocabulary: int
    sequence: int
    tied: bool = False
    experts: int | None = None
    top_k: int = 1
    routing: str | None = None  # "even" or "skewed", in place of what the router would choose
    microbatch: int = 16384  # tokens
    microbatches: int = 4
    # The pip stack stores every attention score, and needs fewer tokens to fit an 80 GB card.
    pip_microbatch: int = 8192
    recipe: str = "plain"  # a key of RECIPES

    @property
    def tokens(self) -> int:
        return self.microbatch * self.microbatches

    @property
    def flops(self) -> int:
        """A step's GEMMs. Causal attention counts half, and nothing counts twice."""
        projections = 2 * self.hidden * (self.heads + self.kv_heads) * self.head_size
        attention = self.heads * self.head_size * self.sequence
        mlp = self.hidden * (3 * self.ffn * self.top_k + (self.experts or 0))
        head = self.hidden * self.vocabulary
        return 6 * self.tokens * (self.layers * (projections + attention + mlp) + head)


_MOE = Model(4, 2048, 768, 32, 4, 128, 18992, 4096, top_k=8)
MODELS = {
    "0.5B": Model(24, 896, 4864, 14, 2, 64, 151936, 2048, tied=True),
    "1.2B": Model(16, 2048, 8192, 32, 8, 64, 128256, 2048, tied=True),
    "8B-slice": Model(8, 4096, 14336, 32, 8, 128, 32064, 4096),
    "MoE-16": _MOE._replace(experts=16, pip_microbatch=16384),
    "MoE-128": _MOE._replace(experts=128),
}
WITH_ROUTINGS = MODELS | {
    f"{name}-{routing}": model._replace(routing=routing)
    for name, model in MODELS.items()
    for routing in ("even", "skewed")
    if model.experts
}
