"""The files that the benchmarks wrote."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks.harness.models import WITH_ROUTINGS
from benchmarks.harness.recipes import RECIPES

Table = Iterator[list[str]]


class Results:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def __getitem__(self, name: str) -> Any:
        return json.loads((self.folder / f"{name}.json").read_bytes())

    def steps(self) -> list[Any]:
        """By recipe, and then by model."""
        found = [self[path.stem] for path in self.folder.glob("step-*.json")]
        recipes, models = list(RECIPES), list(WITH_ROUTINGS)
        return sorted(found, key=lambda r: (recipes.index(r["recipe"]), models.index(r["model"])))


def rival_of(rows: dict[str, Any]) -> Any:
    """The faster of the TE stack's forms."""
    forms = (rows[name] for name in ("te", "te+op-fuser") if name in rows)
    return max(forms, key=lambda row: row["speed"])


def speed_of(rows: dict[str, Any], name: str, by_gpu: bool = False) -> float:
    """By the GPU's time it is 0 where that was not measured."""
    row, rival = rows[name], rival_of(rows)
    if by_gpu:
        return float(rival["gpu_ms"] / row["gpu_ms"]) if row["gpu_ms"] else 0
    return float(row["speed"] / rival["speed"])


def by_memory(results: Results) -> dict[str, Any]:
    """The 1.2B model's SFT step."""
    titles = {
        "te": "TE, full recomputation",
        "te+selective": "TE, the MLP recomputed",
        "te+no-recompute": "TE, no recomputation",
        "te+us": "TE with us",
        "te+us+keep=auto": "TE with us, auto",
        "pip+us": "pip with us",
        "pip+us+keep=auto": "pip with us, auto",
    }
    return {title: results["step-1.2B-sft"]["rows"][name] for name, title in titles.items()}


def card_of(report: Any) -> str:
    return report["device"].split()[1]


def why_no_figure(report: Any, row: str) -> str:
    return report.get("left_out", {}).get(row, "").partition(":")[0]
