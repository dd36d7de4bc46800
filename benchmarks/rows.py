"""A row of the step's table: a stack, and what is added to it, as in `te+us+head=2048`."""

from typing import NamedTuple

STACKS = ("te", "pip")
# The features that a step's time can depend on.
FEATURES = (
    *("losses", "head", "grad_buckets", "attention", "layers", "aux_losses", "optimizer"),
    "moe",
)
HELP = (
    f"a stack ({' or '.join(STACKS)}), then any of: +us; +FEATURE, for that feature of ours "
    f"alone ({', '.join(FEATURES)}); +head=MIB, with +us; +no-check, without the NaN check; "
    "+graphs, with Megatron's CUDA graphs, or TE's on an MoE model; +fused-qkv, with Megatron's "
    "fused_single_qkv_rope"
)


class Row(NamedTuple):
    name: str
    stack: str
    features: tuple[str, ...]  # with none, the process never imports mega_adapt
    head_memory_mib: float | None
    nan_check: bool
    graphs: bool
    fused_qkv: bool

    @property
    def rival(self) -> tuple[str, bool, bool, bool]:
        """Rows that agree in this differ only in settings, and share a process."""
        return self.stack, bool(self.features), self.graphs, self.has_te_flags

    @property
    def has_te_flags(self) -> bool:
        """Whether it runs the TE stack's script, which stock refuses on the pip stack."""
        return self.stack == "te" or {"layers", "attention"}.issubset(self.features)

    @property
    def set_up(self) -> tuple[str, bool, bool, bool]:
        """What a row shares with its stock."""
        return self.stack, self.nan_check, self.graphs, self.fused_qkv


def read_row(text: str) -> Row:
    stack, *words = (word.strip() for word in text.lower().strip(" ,").split("+"))
    budgets = [word for word in words if word.startswith("head=")]
    features = FEATURES if "us" in words else tuple(word for word in words if word in FEATURES)
    known = {"us", "no-check", "graphs", "fused-qkv", *FEATURES}
    known.update(budgets[:1] if "head" in features else ())
    if stack not in STACKS or not known.issuperset(words):
        raise ValueError(f"There is no row {text!r}. A row is {HELP}.")
    return Row(
        name="+".join([stack, *words]),
        stack=stack,
        features=features,
        head_memory_mib=float(budgets[0].removeprefix("head=")) if budgets else None,
        nan_check="no-check" not in words,
        graphs="graphs" in words,
        fused_qkv="fused-qkv" in words,
    )
