"""Draws a benchmark's JSON file as a PNG beside it: `python -m benchmarks.chart FILE...`."""

import argparse
import json
from pathlib import Path

from matplotlib.figure import Figure

OURS, OTHERS = "#1f6feb", "#9aa4af"


def draw_losses(path: Path) -> None:
    report = json.loads(path.read_text())
    figure = Figure(figsize=(11, 2.9), layout="constrained")
    figure.suptitle(f"Cross-entropy, forward and backward, bf16, {report['device']}")
    panels = figure.subplots(1, len(report["shapes"]), sharey=True)
    first = report["shapes"][0]["rivals"]
    names = sorted(first, key=lambda name: -first[name]["ms"])
    for axes, shape in zip(panels, report["shapes"], strict=True):
        times = [shape["rivals"][name]["ms"] for name in names]
        colours = [OURS if name.startswith("mega_adapt") else OTHERS for name in names]
        axes.bar_label(axes.barh(names, times, color=colours), fmt="%.2f", padding=3)
        axes.set_title(f"{shape['tokens']} tokens x {shape['vocabulary']}", fontsize=10)
        axes.set(xlim=(0, max(times) * 1.3), xlabel="ms, lower is better")
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path.with_suffix(".png"), dpi=130)


def draw_curves(path: Path) -> None:
    runs = json.loads(path.read_text())
    stock, ours = runs["stock"]["losses"], runs["mega_adapt"]["losses"]
    steps = range(1, len(ours) + 1)
    figure = Figure(figsize=(9, 3), layout="constrained")
    figure.suptitle(f"examples/train_gpt.py, {runs['mega_adapt']['device']}")
    curves, gap = figure.subplots(1, 2)
    curves.plot(steps, stock, color=OTHERS, linewidth=4, label="stock")
    curves.plot(steps, ours, color=OURS, linewidth=1, label="mega_adapt")
    curves.set(xlabel="step", ylabel="loss")
    curves.legend(frameon=False)
    gap.plot(steps, [a - b for a, b in zip(ours, stock, strict=True)], color=OURS, linewidth=1)
    gap.set(xlabel="step", ylabel="mega_adapt - stock")
    figure.savefig(path.with_suffix(".png"), dpi=130)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path)
    for path in parser.parse_args().files:
        (draw_losses if "shapes" in json.loads(path.read_text()) else draw_curves)(path)


if __name__ == "__main__":
    main()
