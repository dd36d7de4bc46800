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
    report = json.loads(path.read_text())
    curves = report["curves"]
    steps = range(1, len(curves["stock"]) + 1)
    figure = Figure(figsize=(10, 3), layout="constrained")
    figure.suptitle(f"examples/train_gpt.py, {report['device']}")
    both, gaps = figure.subplots(1, 2)
    both.plot(steps, curves["stock"], color=OTHERS, linewidth=4, label="stock")
    both.plot(steps, curves["mega_adapt"], color=OURS, linewidth=1, label="mega_adapt")
    for name, colour in ("stock, nudged", OTHERS), ("mega_adapt", OURS):
        gap = [a - b for a, b in zip(curves[name], curves["stock"], strict=True)]
        gaps.plot(steps, gap, color=colour, linewidth=1, label=name)
    for axes, label in (both, "loss"), (gaps, "loss minus stock's"):
        axes.set(xlabel="step", ylabel=label)
        axes.legend(frameon=False)
    figure.savefig(path.with_suffix(".png"), dpi=130)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path)
    for path in parser.parse_args().files:
        (draw_losses if "shapes" in json.loads(path.read_text()) else draw_curves)(path)


if __name__ == "__main__":
    main()
