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
    lora: bool = False
    needs_te: bool = False  # the pip stack may refuse it
    stock_serves: tuple[str, ...] = ()  # our features that need not run


RECIPES = {
    "sft": Recipe("SFT", _LARGER, _RECOMPUTATION, packed=True),
    "lora": Recipe("LoRA", _LARGER, _RECOMPUTATION, packed=True, lora=True, stock_serves=("moe",)),
    "bf16-moments": Recipe(
        "bf16 moments",
        ("1.2B",),
        optimizer=_PRECISION_AWARE
        | {"exp_avg_dtype": torch.bfloat16, "exp_avg_sq_dtype": torch.bfloat16},
        needs_te=True,
        stock_serves=("optimizer",),
    ),
    "offload": Recipe(
        "offload",
        ("1.2B",),
        optimizer=_PRECISION_AWARE
        | {"optimizer_cpu_offload": True, "optimizer_offload_fraction": 1.0}
        | {"overlap_cpu_optimizer_d2h_h2d": True},
        stock_serves=("optimizer",),
    ),
    "fp8-tensorwise": Recipe(
        "fp8, per tensor",
        ("1.2B", "8B-slice"),
        {"fp8": "hybrid", "fp8_recipe": "tensorwise"},
        needs_te=True,
        stock_serves=("moe", "layers"),
    ),
    "fp8-blockwise": Recipe(
        "fp8, by block",
        ("8B-slice", "MoE-16"),
        {"fp8": "e4m3", "fp8_recipe": "blockwise"},
        needs_te=True,
        stock_serves=("moe", "layers"),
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
