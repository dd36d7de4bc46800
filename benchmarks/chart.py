"""Draws benchmarks' JSON files as a PNG beside them: `python -m benchmarks.chart FILE...`."""

import argparse
import json
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from benchmarks.harness.models import MODELS
from benchmarks.harness.recipes import RECIPES
from benchmarks.tables.results import Results, by_memory, card_of, speed_of, why_no_figure

OURS, VARIANT, OTHERS = "#1f6feb", "#bc4c00", "#9aa4af"
SIDES = ("te+us", "TE with mega_adapt", VARIANT), ("pip+us", "pip alone with mega_adapt", OURS)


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


def draw_steps(results: Results) -> None:
    """Each recipe's speed against the TE stack's, by the clock and by the GPU's own time."""
    reports = [each for each in results.steps() if each["model"] in set(MODELS) - {"MoE-128"}]
    reports = [each for each in reports if not each["recipe"].startswith("lora-")]
    figure = Figure(figsize=(11, 1.4 + 0.45 * len(reports)), layout="constrained")
    cards = " or ".join(sorted(set(map(card_of, reports))))
    figure.suptitle(f"Training speed against Megatron with Transformer Engine (TE), on one {cards}")
    panels = figure.subplots(1, 2, sharex=True, sharey=True)
    for axes, by_gpu in zip(panels, (False, True), strict=True):
        for shift, (name, label, colour) in zip((-0.2, 0.2), SIDES, strict=True):
            speeds = [
                speed_of(r["rows"], name, by_gpu) if name in r["rows"] else 0 for r in reports
            ]
            bars = axes.barh(
                np.arange(len(reports)) + shift, speeds, 0.38, color=colour, label=label
            )
            texts = [
                f"{speed:.2f}" if speed else why_no_figure(report, name) or "not timed"
                for speed, report in zip(speeds, reports, strict=True)
            ]
            axes.bar_label(bars, texts, padding=3, fontsize=9)
        axes.set_title("The GPU's own time" if by_gpu else "The whole step", fontsize=10)
        axes.axvline(1, color="black", linewidth=0.6, zorder=0)
        axes.set(xmargin=0.12, xlabel="times the TE stack's speed, higher is better")
        axes.spines[["top", "right"]].set_visible(False)
    titles = [f"{RECIPES[each['recipe']].title}, {each['model']}" for each in reports]
    panels[0].set_yticks(range(len(reports)), titles)
    panels[0].invert_yaxis()
    handles, _ = panels[0].get_legend_handles_labels()
    figure.legend(handles=handles, frameon=False, loc="outside lower center", ncols=2)
    figure.savefig(results.folder / "step.png", dpi=130)


def draw_memory(results: Results) -> None:
    figure = Figure(figsize=(7, 3.6), layout="constrained")
    figure.suptitle("Speed against memory: the SFT recipe on the 1.2B model")
    axes = figure.subplots()
    for title, row in by_memory(results).items():
        place = row["peak_mib"] / 1024, row["speed"]
        axes.scatter(*place, color=OURS if "pip" in title else VARIANT if "us" in title else OTHERS)
        axes.annotate(title, place, xytext=(6, -3), textcoords="offset points", fontsize=9)
    axes.set(xlabel="peak GiB", ylabel="times TE's speed with full recomputation", xlim=(24, 51))
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(results.folder / "memory.png", dpi=130)


def running_mean(values: list[float], window: int) -> np.ndarray:
    return np.convolve(values, np.ones(window) / window, mode="valid")


def draw_curves(path: Path) -> None:
    """The fp8 benchmark has a row of panels for each of its models."""
    report = json.loads(path.read_text())
    is_fp8 = "distances" in report
    models = report["runs"] if is_fp8 else {"": report["runs"]}
    figure = Figure(figsize=(10, 0.4 + 2.8 * len(models)), layout="constrained")
    figure.suptitle(f"Training loss, running mean of {report['window']} steps, {report['device']}")
    rows = figure.subplots(len(models), 2, squeeze=False)
    for panels, (title, runs) in zip(rows, models.items(), strict=True):
        others = [*report["distances"][title]][1:] if is_fp8 else report["gaps"]
        _plot_curves(panels, runs, report["window"], "TE" if is_fp8 else "stock", others)
        panels[0].set_title(title, fontsize=10)
    figure.savefig(path.with_suffix(".png"), dpi=130)


def _plot_curves(panels: Any, runs: Any, window: int, rival: str, others: Any) -> None:
    losses, gaps = panels
    means = {name: running_mean(run["losses"], window) for name, run in runs.items()}
    steps = np.arange(len(means[rival])) + window
    losses.plot(steps, means[rival], color=OTHERS, linewidth=5, label=rival)
    seeds = [mean for name, mean in means.items() if name.startswith(rival) and name not in others]
    gaps.fill_between(
        steps, np.ptp(seeds, axis=0), color=OTHERS, label=f"spread of 3 {rival} seeds"
    )
    for name, colour, style in zip(others, (OURS, VARIANT), ("-", "--"), strict=False):
        look = {"color": colour, "linewidth": 1.2, "label": name}
        losses.plot(steps, means[name], style, **look)
        gaps.plot(steps, abs(means[name] - means[rival]), style, **look)
    for axes, label in (losses, "loss"), (gaps, f"gap from {rival}"):
        axes.set(xlabel="step", ylabel=label)
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(frameon=False, loc="upper right")
    gaps.set_ylim(0, gaps.get_ylim()[1] * 1.4)  # room for the legend


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path)
    for path in parser.parse_args().files:
        (draw_losses if "shapes" in json.loads(path.read_text()) else draw_curves)(path)


if __name__ == "__main__":
    main()
