"""A row of the step's table: a stack, and what is added to it, as in `te+us+head=2048`."""

import os
from pathlib import Path
from typing import NamedTuple

STACKS = ("te", "pip")
# The features that a step's time can depend on.
FEATURES = (
    *("losses", "head", "grad_buckets", "attention", "layers", "aux_losses", "optimizer"),
    *("moe", "recompute", "lora", "fp8"),
)
HELP = (
    f"a stack ({' or '.join(STACKS)}), then any of: +us; +FEATURE, for that feature of ours "
    f"alone ({', '.join(FEATURES)}); +head=MIB and +keep=MIB or auto, with +us; "
    "+bf16, without the recipe's fp8; "
    "+selective or +no-recompute, in place of the recipe's recomputation; +op-fuser, for "
    "Megatron-Bridge's adapters on TE's operation fuser; +no-check, without the NaN check; "
    "+graphs, with Megatron's CUDA graphs, or TE's on an MoE model; +fused-qkv, with Megatron's "
    "fused_single_qkv_rope; +cutlass, with TE's CUTLASS grouped GEMM; +one-thread, with "
    "torchrun's one thread for an offloaded optimizer; and last @FOLDER, "
    "to take mega_adapt from another checkout"
)


class Row(NamedTuple):
    name: str
    stack: str
    features: tuple[str, ...]  # with none, the process never imports mega_adapt
    head_memory_mib: float | None
    activation_memory_mib: str | None
    recomputation: str  # empty for the recipe's own
    op_fuser: bool
    bf16: bool
    nan_check: bool
    graphs: bool
    fused_qkv: bool
    cutlass: bool
    threads: int  # for an offloaded optimizer
    checkout: str  # empty for this one

    @property
    def rival(self) -> tuple[object, ...]:
        """Rows that agree in this differ only in settings, and share a process."""
        environment = self.stack, self.cutlass, self.checkout
        return *environment, bool(self.features), self.graphs, self.has_te_flags

    @property
    def has_te_flags(self) -> bool:
        """Whether it runs the TE stack's script, which stock refuses on the pip stack."""
        return self.stack == "te" or {"layers", "attention"}.issubset(self.features)

    @property
    def set_up(self) -> tuple[object, ...]:
        """What a row shares with its stock."""
        flags = self.nan_check, self.graphs, self.fused_qkv, self.recomputation, self.op_fuser
        return self.stack, self.cutlass, self.threads, self.bf16, *flags


def read_row(text: str) -> Row:
    set_up, at, checkout = text.strip(" ,").partition("@")
    stack, *words = (word.strip() for word in set_up.lower().split("+"))
    budgets, kept = ([word for word in words if word.startswith(s)] for s in ("head=", "keep="))
    recomputations = [word for word in words if word in ("selective", "no-recompute")]
    features = FEATURES if "us" in words else tuple(word for word in words if word in FEATURES)
    known = {"us", "no-check", "graphs", "fused-qkv", "cutlass", "one-thread", *FEATURES}
    known.update(
        ["op-fuser", "bf16"], recomputations[:1], kept[:1] if "recompute" in features else ()
    )
    known.update(budgets[:1] if "head" in features else ())
    if stack not in STACKS or not known.issuperset(words):
        raise ValueError(f"There is no row {text!r}. A row is {HELP}.")
    if at and not (features and Path(checkout, "mega_adapt", "patches").is_dir()):
        raise ValueError(f"{text!r} needs +us, and a folder that holds mega_adapt/patches/.")
    return Row(
        name="+".join([stack, *words]) + at + checkout,
        stack=stack,
        features=features,
        head_memory_mib=float(budgets[0].removeprefix("head=")) if budgets else None,
        activation_memory_mib=kept[0].removeprefix("keep=") if kept else None,
        recomputation="".join(recomputations),
        op_fuser="op-fuser" in words,
        bf16="bf16" in words,
        nan_check="no-check" not in words,
        graphs="graphs" in words,
        fused_qkv="fused-qkv" in words,
        cutlass="cutlass" in words,
        threads=1 if "one-thread" in words else min(16, len(os.sched_getaffinity(0))),
        checkout=checkout,
    )
