"""Draws benchmarks' JSON files as a PNG beside them: `python -m benchmarks.chart FILE...`."""

import argparse
import json
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

OURS, VARIANT, OTHERS = "#1f6feb", "#bc4c00", "#9aa4af"
STACKS = {"te": "With Transformer Engine", "pip": "With nothing but pip"}
SIDES = ("", "stock", OTHERS), ("+us", "with mega_adapt", OURS)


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


def draw_steps(paths: list[Path]) -> None:
    """Each row's speed against the TE stack's, from a file for each model."""
    reports = {report["model"]: report for report in map(json.loads, map(Path.read_text, paths))}
    figure = Figure(figsize=(11, 3.7), layout="constrained")
    cards = " or ".join(sorted({report["device"].split()[1] for report in reports.values()}))
    figure.suptitle(f"Training speed against Megatron with Transformer Engine (TE), on one {cards}")
    panels = figure.subplots(1, 2, sharex=True, sharey=True)
    places = np.arange(len(reports))
    fastest = max(row["speed"] for report in reports.values() for row in report["rows"].values())
    for axes, (stack, title) in zip(panels, STACKS.items(), strict=True):
        for shift, (suffix, label, colour) in zip((-0.2, 0.2), SIDES, strict=True):
            speeds = [
                report["rows"].get(stack + suffix, {}).get("speed", np.nan)
                for report in reports.values()
            ]
            bars = axes.barh(places + shift, speeds, 0.38, color=colour, label=label)
            axes.bar_label(bars, fmt="%.3f", padding=3, fontsize=9)
        axes.set_title(title, fontsize=10)
        axes.axvline(1, color="black", linewidth=0.6, zorder=0)
        axes.set(xlim=(0, fastest * 1.12), xlabel="times the TE stack's speed, higher is better")
        axes.spines[["top", "right"]].set_visible(False)
    panels[0].set_yticks(places, list(reports))
    panels[0].invert_yaxis()
    handles, _ = panels[0].get_legend_handles_labels()
    figure.legend(handles=handles, frameon=False, loc="outside lower center", ncols=2)
    figure.savefig(paths[0].with_name("step.png"), dpi=130)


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
    for name, colour, style in zip(report["gaps"], (OURS, VARIANT), ("-", "--"), strict=False):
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
    files = parser.parse_args().files
    if steps := [path for path in files if path.name.startswith("step-")]:
        draw_steps(steps)
    for path in set(files) - set(steps):
        (draw_losses if "shapes" in json.loads(path.read_text()) else draw_curves)(path)


if __name__ == "__main__":
    main()
