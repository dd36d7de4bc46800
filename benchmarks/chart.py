"""Draws a benchmark's JSON file as a PNG beside it: `python -m benchmarks.chart FILE...`."""

import argparse
import json
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

OURS, VARIANT, OTHERS = "#1f6feb", "#bc4c00", "#9aa4af"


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


def running_mean(values: list[float], window: int) -> np.ndarray:
    return np.convolve(values, np.ones(window) / window, mode="valid")


def draw_curves(path: Path) -> None:
    report = json.loads(path.read_text())
    window = report["window"]
    means = {name: running_mean(run["losses"], window) for name, run in report["runs"].items()}
    stock = means["stock"]
    steps = np.arange(len(stock)) + window
    figure = Figure(figsize=(10, 3.2), layout="constrained")
    figure.suptitle(f"Training loss, running mean of {window} steps, {report['device']}")
    losses, gaps = figure.subplots(1, 2)
    losses.plot(steps, stock, color=OTHERS, linewidth=5, label="stock")
    seeds = np.array([mean for name, mean in means.items() if name.startswith("stock")])
    gaps.fill_between(steps, np.ptp(seeds, axis=0), color=OTHERS, label="spread of 3 stock seeds")
    for name, colour, style in zip(report["gaps"], (OURS, VARIANT), ("-", "--"), strict=True):
        losses.plot(steps, means[name], style, color=colour, linewidth=1.2, label=name)
        gaps.plot(steps, abs(means[name] - stock), style, color=colour, linewidth=1.2, label=name)
    for axes, label in (losses, "loss"), (gaps, "gap from stock"):
        axes.set(xlabel="step", ylabel=label)
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(frameon=False, loc="upper right")
    gaps.set_ylim(0, gaps.get_ylim()[1] * 1.4)  # room for the legend
    figure.savefig(path.with_suffix(".png"), dpi=130)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path)
    for path in parser.parse_args().files:
        (draw_losses if "shapes" in json.loads(path.read_text()) else draw_curves)(path)


if __name__ == "__main__":
    main()
