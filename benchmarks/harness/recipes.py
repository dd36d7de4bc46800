"""What people train with, on top of the plain step."""

from typing import Any, NamedTuple

import torch

from benchmarks.harness.models import MODELS, Model

_RECOMPUTATION = {
    "recompute_granularity": "full",
    "recompute_method": "uniform",
    "recompute_num_layers": 1,
}
_PRECISION_AWARE = {"use_precision_aware_optimizer": True}
_LARGER = "1.2B", "8B-slice", "MoE-16"


class Recipe(NamedTuple):
    title: str
    models: tuple[str, ...]  # unless others are asked for
    config: dict[str, Any] = {}  # noqa: RUF012
    optimizer: dict[str, Any] = {}  # noqa: RUF012
    sizes: dict[str, int] = {}  # noqa: RUF012
    packed: bool = False  # each microbatch is one row of many documents
    lora: tuple[str, int] | None = None  # one of `lora.FORMS`, and the rank
    stock_serves: tuple[str, ...] = ()  # our features that need not run

    @property
    def is_fp8(self) -> bool:
        return "fp8" in self.config

    @property
    def is_offloaded(self) -> bool:
        return "optimizer_cpu_offload" in self.optimizer


def _lora(title: str, form: str, rank: int) -> Recipe:
    others = ("lora", "recompute") if form == "unknown" else ()
    return Recipe(
        title, _LARGER, _RECOMPUTATION, packed=True, lora=(form, rank), stock_serves=others
    )


RECIPES = {
    "sft": Recipe("SFT", _LARGER, _RECOMPUTATION, packed=True),
    "lora": _lora("LoRA", "bridge", 16),
    "lora-8": _lora("LoRA, rank 8", "bridge", 8),
    "lora-64": _lora("LoRA, rank 64", "bridge", 64),
    "lora-swift": _lora("LoRA, ms-swift's", "swift", 16),
    "lora-unknown": _lora("LoRA, unknown class", "unknown", 16),
    "bf16-moments": Recipe(
        "bf16 moments",
        ("1.2B", "MoE-16"),
        optimizer=_PRECISION_AWARE
        | {"exp_avg_dtype": torch.bfloat16, "exp_avg_sq_dtype": torch.bfloat16},
    ),
    "offload": Recipe(
        "offload",
        ("1.2B", "MoE-16"),
        optimizer=_PRECISION_AWARE
        | {"optimizer_cpu_offload": True, "optimizer_offload_fraction": 1.0}
        | {"overlap_cpu_optimizer_d2h_h2d": True},
    ),
    "fp8-tensorwise": Recipe(
        "fp8, per tensor",
        ("1.2B", "8B-slice"),
        {"fp8": "hybrid", "fp8_recipe": "tensorwise"},
    ),
    "fp8-blockwise": Recipe(
        "fp8, by block",
        ("8B-slice", "MoE-16"),
        {"fp8": "e4m3", "fp8_recipe": "blockwise"},
    ),
    "small-microbatch": Recipe(
        "small microbatch",
        ("MoE-16",),
        sizes={"microbatch": 4096, "pip_microbatch": 4096, "microbatches": 8},
    ),
    "plain": Recipe("plain", tuple(MODELS)),
}


def with_recipe(model: Model, name: str) -> Model:
    return model._replace(recipe=name, **RECIPES[name].sizes)
