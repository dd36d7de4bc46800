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


def card_of(report: Any) -> str:
    return report["device"].split()[1]


def why_no_figure(report: Any, row: str) -> str:
    return report.get("left_out", {}).get(row, "").partition(":")[0]
